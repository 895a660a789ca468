/* Sockets and single-producer, single-consumer rings behind one interface.
 *
 * Even a large message goes through the ring, in two copies that overlap. One copy by the kernel
 * leaves the sender's core idle, and is slower. Splitting that copy between the two would let a
 * frozen sender write after the call had failed.
 *
 * Every shared word has one writer. Positions count bytes from the start of the stream.
 *
 * A side that wants to sleep stores a new number for its sleep, then looks at the ring once more.
 * The other side moves its position, then looks at that number, and writes one byte to the socket
 * if it is new, and not 0. A full fence stands between the store and the load on both sides, so at
 * least one of them sees the other, and no wake-up is lost. */
#include "link.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/socket.h>

#include "common/common.h"
#include "kernels/copy.h"
#include "net/resumable_link.h"

#define CAPACITY ((uint64_t)1 << 20)
/* A copy is published in eighths, within these limits, so that both sides copy at once. */
#define SMALLEST_PIECE ((uint64_t)8 << 10)
#define PIECE ((uint64_t)32 << 10)
/* Freeing less room is not worth a fence. A writer that lacks it has a full ring ahead of it. */
#define LEAST_TOLD 4096
/* Two cache lines, because processors prefetch lines in pairs. */
#define OWN_LINES _Alignas(128)

struct kf_ring {
    OWN_LINES _Atomic uint64_t produced;
    _Atomic int writer_core;
    OWN_LINES _Atomic uint64_t consumed;
    OWN_LINES _Atomic uint64_t reader_sleeps;
    OWN_LINES _Atomic uint64_t writer_sleeps;
    OWN_LINES char data[CAPACITY];
};

uint64_t kf_link_rings_size(void) { return 2 * sizeof(kf_ring); }

void kf_link_attach_rings(kf_link *link, void *memory, int side) {
    kf_ring *rings = memory;
    link->outgoing = &rings[side != 0];
    link->incoming = &rings[side == 0];
    /* Streaming also sends the reader to main memory, which the timing misses. */
    link->timing.margin_percent = 50;
}

/* Never crosses the end of the ring, whatever the peer has stored in shared memory. */
static uint64_t next_piece(uint64_t position, uint64_t possible, uint64_t wanted) {
    return smaller(smaller(possible, wanted), smaller(PIECE, CAPACITY - position % CAPACITY));
}

static void wake_if_sleeping(int fd, _Atomic uint64_t *sleeps, uint64_t *wake_ups) {
    uint64_t latest = atomic_load_explicit(sleeps, memory_order_relaxed);
    if (!latest || latest == *wake_ups) return;
    /* A full socket wakes the peer already, and a closed one is noticed before we sleep. */
    if (send(fd, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT) == 1 || errno == EAGAIN || errno == EPIPE)
        *wake_ups = latest;
}

/* The look that counts. Those between pieces have no fence, which would wait for each copy. */
static void wake_for_certain(int fd, _Atomic uint64_t *sleeps, uint64_t *wake_ups) {
    atomic_thread_fence(memory_order_seq_cst);
    wake_if_sleeping(fd, sleeps, wake_ups);
}

/* Each way of copying is timed in a part of the ring that is always written so. Anywhere else, the
 * time would depend on the way that was used there in the last lap. */
static void copy_to_ring(kf_link *link, const char *data, uint64_t size) {
    uint64_t at = link->sent % CAPACITY;
    char *target = link->outgoing->data + at;
    if (at < 2 * PIECE) copy_timed(&link->timing, at >= PIECE, target, data, size);
    else if (streaming_wins(&link->timing)) copy_streaming(target, data, size);
    else copy_payload(target, data, size);
}

static int64_t ring_send(kf_link *link, const char *data, uint64_t size) {
    kf_ring *ring = link->outgoing;
    if (link->peer_closed) return -EPIPE;
    int core = sched_getcpu();
    uint64_t moved = 0, most = size / 8 > SMALLEST_PIECE ? size / 8 : SMALLEST_PIECE;
    while (moved < size) {
        /* The reader's line is fetched only when the last known position leaves too little room. */
        if (link->sent - link->known_consumed + smaller(size - moved, PIECE) > CAPACITY)
            link->known_consumed = atomic_load_explicit(&ring->consumed, memory_order_acquire);
        uint64_t used = link->sent - link->known_consumed;
        if (used > CAPACITY) return -EPROTO;
        uint64_t piece = next_piece(link->sent, CAPACITY - used, smaller(most, size - moved));
        if (piece == 0) break;
        copy_to_ring(link, data + moved, piece);
        moved += piece;
        link->sent += piece;
        atomic_store_explicit(&ring->writer_core, core, memory_order_relaxed);
        atomic_store_explicit(&ring->produced, link->sent, memory_order_release);
        wake_if_sleeping(link->fd, &ring->reader_sleeps, &link->reader_wake_ups);
    }
    if (moved) wake_for_certain(link->fd, &ring->reader_sleeps, &link->reader_wake_ups);
    return (int64_t)moved;
}

static int64_t ring_receive(kf_link *link, char *data, uint64_t size) {
    kf_ring *ring = link->incoming;
    uint64_t moved = 0, told = link->told_consumed;
    while (moved < size) {
        uint64_t produced = atomic_load_explicit(&ring->produced, memory_order_acquire);
        uint64_t ready = produced - link->received;
        if (ready > CAPACITY) return -EPROTO;
        uint64_t piece = next_piece(link->received, ready, size - moved);
        if (piece == 0) {
            /* The next bytes then come along with the news of them, and not after it. */
            __builtin_prefetch(ring->data + link->received % CAPACITY);
            __builtin_prefetch(ring->data + (link->received + 64) % CAPACITY);
            break;
        }
        const char *source = ring->data + link->received % CAPACITY;
        if (link->streams_input) copy_streaming(data + moved, source, piece);
        else copy_payload(data + moved, source, piece);
        moved += piece;
        link->received += piece;
        if (link->received - link->told_consumed < LEAST_TOLD) continue;
        link->told_consumed = link->received;
        atomic_store_explicit(&ring->consumed, link->received, memory_order_release);
        wake_if_sleeping(link->fd, &ring->writer_sleeps, &link->writer_wake_ups);
    }
    if (link->told_consumed != told)
        wake_for_certain(link->fd, &ring->writer_sleeps, &link->writer_wake_ups);
    return moved == 0 && link->peer_closed ? -EPIPE : (int64_t)moved;
}

int64_t kf_link_send(kf_link *link, const void *data, uint64_t size) {
    if (link->resumable) return resumable_send(link, data, size);
    if (link->outgoing) return ring_send(link, data, size);
    ssize_t moved = send(link->fd, data, size, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (moved < 0) return socket_failure();
    link->sent += (uint64_t)moved;
    return moved;
}

int64_t kf_link_receive(kf_link *link, void *data, uint64_t size) {
    if (link->resumable) return resumable_receive(link, data, size);
    if (link->incoming) return ring_receive(link, data, size);
    ssize_t moved = recv(link->fd, data, size, MSG_DONTWAIT);
    if (moved > 0) link->received += (uint64_t)moved;
    if (moved != 0) return moved < 0 ? socket_failure() : moved;
    link->peer_closed = 1;
    return -EPIPE;
}

static int ring_can_move(const kf_link *link, int to_receive, int to_send) {
    if (to_receive &&
        atomic_load_explicit(&link->incoming->produced, memory_order_relaxed) != link->received)
        return 1;
    if (!to_send) return 0;
    uint64_t consumed = atomic_load_explicit(&link->outgoing->consumed, memory_order_relaxed);
    return link->sent - consumed != CAPACITY;
}

static void announce_sleep(_Atomic uint64_t *sleep, uint64_t number) {
    atomic_store_explicit(sleep, number, memory_order_relaxed);
}

/* True once the socket is empty and open. Reading that far finds an end hidden behind wake-ups. */
static int discard_wake_ups(kf_link *link) {
    for (int round = 0; round < 4; round++) {
        char stale[256];
        ssize_t count = recv(link->fd, stale, sizeof stale, MSG_DONTWAIT);
        if (count > 0) continue;
        if (count < 0 && socket_failure() == 0) return 1;
        link->peer_closed = 1;
        break;
    }
    return 0;
}

int kf_link_prepare_wait(kf_link *link, int to_receive, int to_send) {
    if (link->resumable) return resumable_prepare_wait(link, to_receive, to_send);
    if (!link->incoming) return (to_receive ? POLLIN : 0) | (to_send ? POLLOUT : 0);
    if (link->peer_closed || ring_can_move(link, to_receive, to_send)) return 0;

    /* Old wake-ups go before this sleep is announced, so that its own wake-up stays. */
    if (!discard_wake_ups(link)) return 0;
    if (to_receive) announce_sleep(&link->incoming->reader_sleeps, ++link->sleeps);
    if (to_send) announce_sleep(&link->outgoing->writer_sleeps, ++link->sleeps);
    atomic_thread_fence(memory_order_seq_cst);
    return ring_can_move(link, to_receive, to_send) ? 0 : POLLIN;
}

int link_watch(kf_link *link, int to_send, link_watcher *watcher) {
    if (link->resumable) return resumable_watch(link, 1, to_send, watcher);
    int events = kf_link_prepare_wait(link, 1, to_send);
    return events ? set_watched_events(watcher, link->fd, events) : 0;
}

void link_unwatch(kf_link *link, link_watcher *watcher) {
    if (link->resumable) {
        resumable_watch(link, 0, 0, watcher);
    } else if (link->incoming) {
        announce_sleep(&link->incoming->reader_sleeps, 0);
        announce_sleep(&link->outgoing->writer_sleeps, 0);
    } else {
        set_watched_events(watcher, link->fd, 0);
    }
}

int link_descriptor(kf_link *link) {
    return link->resumable ? resumable_descriptor(link) : link->fd;
}

int link_shares_core(kf_link *link, int core) {
    if (link->incoming)
        return atomic_load_explicit(&link->incoming->writer_core, memory_order_relaxed) == core;
    /* Within a machine, a packet is received on its sender's core. */
    int theirs;
    socklen_t size = sizeof theirs;
    return !getsockopt(link_descriptor(link), SOL_SOCKET, SO_INCOMING_CPU, &theirs, &size) &&
           theirs == core;
}
