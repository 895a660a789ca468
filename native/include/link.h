/* A byte stream that never blocks: a socket, two shared-memory rings beside a Unix socket, or
 * checked records that outlive their TCP connections (resumable.h).
 *
 * With rings, the socket carries only wake-ups, and tells of the peer's death by closing.
 * One thread at a time may use a link. */
#pragma once
#include <stdint.h>
#include "copy_timing.h"

typedef struct kf_ring kf_ring;
typedef struct kf_resumable kf_resumable;

typedef struct {
    int fd;
    kf_ring *incoming; /* both NULL on a plain socket */
    kf_ring *outgoing;
    int peer_closed;
    uint64_t sent, received; /* bytes so far, which others may read */
    uint64_t window;         /* bytes that must be on their way to fill a long link, or 0 */
    /* Private, and zero at first. Kept out of shared memory, where the peer could change them. */
    uint64_t known_consumed; /* the peer's reading position, when we last looked */
    uint64_t reader_wake_ups, writer_wake_ups; /* the peer's sleeps that we have ended */
    uint64_t sleeps, told_consumed;
    copy_timing timing;
    int streams_input; /* what is received next is too large to stay in cache */
    int expects_more; /* lets the kernel hold back what a resumable link sends, until a push */
    kf_resumable *resumable;                   /* or NULL. With one, `fd` is -1. */
} kf_link;

/* Bytes of zeroed shared memory that hold both rings. */
uint64_t kf_link_rings_size(void);
/* Moves the stream to rings in `memory`. One end passes `side` 0, and the other 1. */
void kf_link_attach_rings(kf_link *link, void *memory, int side);

/* Both return the bytes moved, 0 if none can move now, or -errno. `size` must not be 0.
 * The end of the stream is -EPIPE, and comes only after everything sent has been received.
 * A resumable link may copy more than it counts, so a send that falls short must be followed by
 * the rest of the same bytes. */
int64_t kf_link_send(kf_link *link, const void *data, uint64_t size);
int64_t kf_link_receive(kf_link *link, void *data, uint64_t size);

/* Call before sleeping. Returns the poll(2) events to wait for on `fd`, or 0 to try again now. */
int kf_link_prepare_wait(kf_link *link, int to_receive, int to_send);
