/* The router's side of a resumable link: a stream of records that outlives its TCP connections.
 *
 * The link's user sends and receives through link.h, on any one thread. These functions may be
 * called meanwhile, from another. When the connection breaks, the user merely finds that nothing
 * moves, and the socket reports POLLRDHUP to the router. Any of these may let the user move again
 * with no event on the socket, so the router must wake it afterwards. */
#pragma once
#include <stdint.h>
#include "link.h"
#include "records.h"
#include "tls.h"

/* The most that a link keeps for resending, unless its `window` is larger. */
#define KF_LINK_WINDOW 4194304

typedef struct {
    kf_records_state records; /* its `has_output` covers TLS too */
    int error;                /* the errno that broke the connection, or 0 */
    int is_mid_record;        /* of TLS, whose lengths have no checksum */
} kf_link_state;

/* Makes a zeroed link resumable, with no connection yet. Returns 0 if memory is short. */
int kf_link_make_resumable(kf_link *link, int is_encrypted, int activity_fd);
/* Undoes that, and frees its buffers. The user must have stopped. */
void kf_link_release(kf_link *link);

/* Goes on over this socket, through `tls` if the link is encrypted. Returns 0 or -EPROTO. */
int kf_link_connect(kf_link *link, int fd, kf_tls *tls, uint64_t peer_received);
/* Writes what the socket takes. With `to_read`, it also takes in all that has arrived. */
kf_link_state kf_link_pump(kf_link *link, int to_read);
/* Frees what an idle link no longer needs of a larger window. */
void kf_link_shrink(kf_link *link);
/* Takes in what has arrived, and lets go of the socket and its TLS. */
kf_link_state kf_link_disconnect(kf_link *link);
/* Queues the end of the stream, behind all that was sent. */
void kf_link_end(kf_link *link);
/* For good: once the user has had all that was received, its calls return -code. */
void kf_link_fail(kf_link *link, int code);

/* Whether the link has written, or waited within a TLS record, since this was last asked. The
 * first time that it does, it signals the eventfd `activity_fd`. */
int kf_link_take_activity(kf_link *link);
