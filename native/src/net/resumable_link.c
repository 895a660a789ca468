/* Moves a link's records over its current connection.
 *
 * Bytes count as sent only once the kernel has their whole record. So nothing that the user is
 * done with waits for the router, except after a break. */
#include "net/resumable_link.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "common/common.h"
#include "kernels/copy.h"
#include "resumable.h"

/* Small enough to stay in cache from the kernel's copy to the check and the reduction. With its
 * header it fits four of the kernel's largest packets: a tiny fifth costs a tenth of the speed. */
#define LONGEST_RECORD (254 << 10)
/* Up to here, a copy behind the header is cheaper than a TLS record of its own. */
#define LONGEST_JOINED 4096

struct kf_resumable {
    int activity_fd;
    _Atomic int is_active;
    int may_be_unsettled, is_settling; /* only the user touches these */

    pthread_mutex_t lock; /* guards all below. No other lock is taken while it is held. */
    kf_records *records;
    uint64_t unreported; /* appended, but not yet counted in a send's result */
    int fd;              /* or -1 */
    kf_tls *tls;
    int error;   /* of the current connection */
    int failure; /* of the link */
    int send_flags;
    int may_hold_input; /* inside TLS, where the socket shows nothing of it */
};

static void note_activity(kf_resumable *l) {
    if (atomic_load_explicit(&l->is_active, memory_order_relaxed)) return;
    atomic_store(&l->is_active, 1);
    signal_eventfd(l->activity_fd);
}

static int is_connected(const kf_resumable *l) { return l->fd >= 0 && !l->error; }

static void note_break(kf_resumable *l, int code) {
    if (!l->error || code == EBADMSG) l->error = code;
    shutdown(l->fd, SHUT_RD); /* wakes the router, and sends nothing */
}

static kf_link_state look(const kf_resumable *l) {
    kf_link_state state = {kf_records_look(l->records), l->error, 0};
    if (l->tls) {
        state.records.has_output |= kf_tls_has_output(l->tls);
        state.is_mid_record = kf_tls_is_mid_record(l->tls);
    }
    return state;
}

/* The kernel copies from the resend ring. Lending it the pages with vmsplice was no faster. */
static int64_t write_plain(kf_resumable *l, const kf_piece *pieces) {
    struct iovec parts[] = {{(void *)pieces[0].data, pieces[0].size},
                            {(void *)pieces[1].data, pieces[1].size}};
    ssize_t sent = sendmsg(l->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2},
                           MSG_NOSIGNAL | MSG_DONTWAIT | l->send_flags);
    return sent < 0 ? socket_failure() : sent;
}

static int64_t write_encrypted(kf_resumable *l, const kf_piece *pieces) {
    int flushed = kf_tls_flush(l->tls);
    if (flushed <= 0) return flushed;
    char joined[KF_RECORD_HEADER_BYTES + LONGEST_JOINED];
    uint64_t lead = pieces[1].size <= LONGEST_JOINED ? pieces[1].size : 0;
    memcpy(mempcpy(joined, pieces[0].data, pieces[0].size), pieces[1].data, lead);
    int64_t first =
        pieces[0].size + lead ? kf_tls_encrypt(l->tls, joined, pieces[0].size + lead) : 0;
    if (first < 0 || lead == pieces[1].size) return first;
    int64_t second = kf_tls_encrypt(l->tls, pieces[1].data, pieces[1].size);
    return second < 0 ? second : first + second;
}

/* Returns whether the kernel has all that there was to write. */
static int write_output(kf_resumable *l) {
    if (!is_connected(l)) return 0;
    int64_t result = 1;
    for (kf_piece pieces[2]; result > 0 && kf_records_output(l->records, pieces);) {
        note_activity(l);
        result = (l->tls ? write_encrypted : write_plain)(l, pieces);
        if (result > 0) kf_records_written(l->records, (uint64_t)result);
    }
    if (result > 0 && l->tls) result = kf_tls_flush(l->tls);
    if (result < 0) note_break(l, (int)-result);
    return result > 0;
}

static int64_t read_plain(int fd, char *space, uint64_t size) {
    ssize_t count = recv(fd, space, size, MSG_DONTWAIT);
    return count > 0 ? count : count ? socket_failure() : -EPIPE;
}

/* Reads once, and returns whether to go on. A socket that failed to write may still hold input. */
static int read_input(kf_resumable *l) {
    if (l->fd < 0 || l->error == EBADMSG) return 0;
    uint64_t size;
    char *space = kf_records_space(l->records, &size);
    if (!space) l->failure = ENOMEM;
    int64_t count = !space   ? -ENOMEM
                    : l->tls ? kf_tls_receive(l->tls, space, size)
                             : read_plain(l->fd, space, size);
    l->may_hold_input = l->tls && count > 0;
    if (count > 0 && kf_records_filled(l->records, (uint64_t)count)) count = -EBADMSG;
    if (count < 0) note_break(l, (int)-count);
    if (!count && l->tls && kf_tls_is_mid_record(l->tls)) note_activity(l);
    return count > 0;
}

static void read_all_input(kf_resumable *l) {
    while (!kf_records_look(l->records).peer_has_ended && read_input(l)) {
    }
}

/* What a call that cannot move returns. */
static int64_t why_not(const kf_resumable *l) {
    return kf_records_look(l->records).peer_has_ended ? -EPIPE : -l->failure;
}

static int has_delivered_all(const kf_resumable *l) {
    kf_records_state state = kf_records_look(l->records);
    return state.delivered == state.appended;
}

static int64_t send_locked(kf_resumable *l, const void *data, uint64_t size) {
    if (!l->unreported && !why_not(l) && write_output(l)) {
        if (kf_records_look(l->records).is_ring_full) read_all_input(l); /* for acknowledgements */
        int64_t taken = kf_records_append(l->records, data, size);
        if (taken < 0) return -(l->failure = (int)-taken);
        l->unreported = (uint64_t)taken;
    }
    if (!l->unreported || !(write_output(l) || has_delivered_all(l))) return why_not(l);
    size = smaller(size, l->unreported);
    l->unreported -= size;
    return (int64_t)size;
}

int64_t resumable_send(kf_link *link, const void *data, uint64_t size) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    l->send_flags = link->expects_more ? MSG_MORE : 0;
    int64_t result = send_locked(l, data, size);
    l->send_flags = 0;
    l->may_be_unsettled = kf_records_look(l->records).awaits_acknowledgement;
    pthread_mutex_unlock(&l->lock);
    if (result > 0) link->sent += (uint64_t)result;
    return result;
}

void link_push(kf_link *link) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    if (l->fd >= 0) setsockopt(l->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    pthread_mutex_unlock(&l->lock);
}

int resumable_may_be_unsettled(const kf_link *link) { return link->resumable->may_be_unsettled; }

static int needs_no_acknowledgement(const kf_resumable *l) {
    return why_not(l) || !kf_records_look(l->records).awaits_acknowledgement;
}

int resumable_settle(kf_link *link) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    int queued = 1;
    if (!needs_no_acknowledgement(l) && write_output(l)) ioctl(l->fd, SIOCOUTQ, &queued);
    while (queued && !needs_no_acknowledgement(l) && read_input(l)) {
    }
    l->is_settling = queued && !needs_no_acknowledgement(l);
    pthread_mutex_unlock(&l->lock);
    return !l->is_settling;
}

int64_t resumable_peek(kf_link *link, const char **data) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    while (!kf_records_peek(l->records).size && !why_not(l) && read_input(l)) {
    }
    kf_piece ready = kf_records_peek(l->records);
    *data = ready.data;
    if (ready.size) return (int64_t)ready.size;
    write_output(l); /* an acknowledgement that found the socket full */
    int64_t result = why_not(l);
    pthread_mutex_unlock(&l->lock);
    return result;
}

void resumable_consume(kf_link *link, uint64_t size) {
    kf_resumable *l = link->resumable;
    kf_records_consume(l->records, size);
    write_output(l);
    pthread_mutex_unlock(&l->lock);
    link->received += size;
}

int64_t resumable_receive(kf_link *link, void *data, uint64_t size) {
    const char *ready;
    int64_t count = resumable_peek(link, &ready);
    if (count <= 0) return count;
    copy_payload(data, ready, size = smaller(size, (uint64_t)count));
    resumable_consume(link, size);
    return (int64_t)size;
}

static int events_to_await(const kf_resumable *l, int to_receive, int to_send) {
    kf_records_state state = look(l).records;
    if (why_not(l) || (to_receive && state.received > state.consumed)) return 0;
    if (!is_connected(l)) return POLLIN; /* on no descriptor: the router's wake-up ends the wait */
    if (to_receive && l->may_hold_input) return 0;
    if (state.has_output) return POLLOUT | (to_receive ? POLLIN : 0);
    if (l->is_settling) return state.awaits_acknowledgement ? POLLIN : 0;
    return to_send && (l->unreported || state.room) ? 0 : POLLIN;
}

int resumable_prepare_wait(kf_link *link, int to_receive, int to_send) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    int events = events_to_await(l, to_receive, to_send);
    pthread_mutex_unlock(&l->lock);
    return events;
}

int resumable_watch(kf_link *link, int is_wanted, int to_send, link_watcher *watcher) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    int events = is_wanted ? events_to_await(l, 1, to_send) : 0, fd = is_connected(l) ? l->fd : -1;
    int result = is_wanted && !events ? 0 : set_watched_events(watcher, fd, events);
    pthread_mutex_unlock(&l->lock);
    return result;
}

int resumable_descriptor(kf_link *link) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    int fd = is_connected(l) ? l->fd : -1;
    pthread_mutex_unlock(&l->lock);
    return fd;
}

/* The router's side */

int kf_link_make_resumable(kf_link *link, int is_encrypted, int activity_fd) {
    kf_resumable *l = malloc(sizeof *l);
    kf_records *records = l ? kf_records_new(KF_LINK_WINDOW, LONGEST_RECORD, !is_encrypted) : NULL;
    if (!records) {
        free(l);
        return 0;
    }
    *l = (kf_resumable){.activity_fd = activity_fd,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .records = records,
                        .fd = -1};
    link->resumable = l;
    link->fd = -1;
    return 1;
}

void kf_link_release(kf_link *link) {
    kf_records_free(link->resumable->records);
    free(link->resumable);
    link->resumable = NULL;
}

int kf_link_connect(kf_link *link, int fd, kf_tls *tls, uint64_t peer_received) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    kf_records_widen(l->records, link->window);
    int result = kf_records_restart(l->records, peer_received);
    if (!result) l->fd = fd, l->tls = tls, l->error = 0;
    note_activity(l); /* the handshake's last record may never be acknowledged */
    pthread_mutex_unlock(&l->lock);
    return result;
}

kf_link_state kf_link_pump(kf_link *link, int to_read) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    write_output(l);
    if (to_read) read_all_input(l);
    kf_link_state state = look(l);
    pthread_mutex_unlock(&l->lock);
    return state;
}

void kf_link_shrink(kf_link *link) {
    pthread_mutex_lock(&link->resumable->lock);
    kf_records_shrink(link->resumable->records);
    pthread_mutex_unlock(&link->resumable->lock);
}

kf_link_state kf_link_disconnect(kf_link *link) {
    kf_resumable *l = link->resumable;
    pthread_mutex_lock(&l->lock);
    read_all_input(l);
    kf_link_state state = look(l);
    l->fd = -1, l->tls = NULL, l->error = 0;
    pthread_mutex_unlock(&l->lock);
    return state;
}

void kf_link_end(kf_link *link) {
    pthread_mutex_lock(&link->resumable->lock);
    kf_records_end(link->resumable->records);
    pthread_mutex_unlock(&link->resumable->lock);
}

void kf_link_fail(kf_link *link, int code) {
    pthread_mutex_lock(&link->resumable->lock);
    link->resumable->failure = code;
    pthread_mutex_unlock(&link->resumable->lock);
}

int kf_link_take_activity(kf_link *link) { return atomic_exchange(&link->resumable->is_active, 0); }
