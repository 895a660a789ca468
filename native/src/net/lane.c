#include "net/lane.h"

#include <string.h>

#include "net/link_waiting.h"
#include "net/resumable_link.h"

/* Enough to take a small ballot's header and body in one system call. */
#define READ_AHEAD_BYTES 8192

static kf_link *usable_link(const lane_set *lanes, int peer) {
    lane *l = &lanes->by_peer[peer];
    return l->has_failed ? NULL : atomic_load(&l->link);
}

/* Turns a link's result into the bytes moved, and notes a failure or a wait for `event`. */
static uint64_t note_result(lane_set *lanes, int peer, int64_t result, int event) {
    lane *l = &lanes->by_peer[peer];
    if (result > 0) return (uint64_t)result;
    if (result < 0) {
        l->has_failed = 1;
        report_fault(lanes->control, KF_LANE_FAULT, peer, (int)-result);
    } else {
        if (!l->awaited_events) lanes->awaited_peers[lanes->awaited_count++] = peer;
        l->awaited_events |= event;
    }
    return 0;
}

uint64_t lane_send(lane_set *lanes, int peer, const void *data, uint64_t size) {
    kf_link *link = usable_link(lanes, peer);
    if (!link) return 0;
    uint64_t moved = note_result(lanes, peer, kf_link_send(link, data, size), POLLOUT);
    lane *l = &lanes->by_peer[peer];
    if (link->resumable && !l->is_unsettled && resumable_may_be_unsettled(link)) {
        l->is_unsettled = 1;
        l->next_unsettled = lanes->unsettled;
        lanes->unsettled = l;
    }
    return moved;
}

int lanes_settle(lane_set *lanes) {
    for (lane *l; (l = lanes->unsettled); lanes->unsettled = l->next_unsettled) {
        if (!resumable_settle(atomic_load(&l->link)))
            return (int)note_result(lanes, (int)(l - lanes->by_peer), 0, POLLOUT);
        l->is_unsettled = 0;
    }
    return 1;
}

static inline uint64_t receive_from_link(lane_set *lanes, int peer, void *data, uint64_t size) {
    kf_link *link = usable_link(lanes, peer);
    return link ? note_result(lanes, peer, kf_link_receive(link, data, size), POLLIN) : 0;
}

int lane_can_peek(const lane_set *lanes, int peer) {
    kf_link *link = usable_link(lanes, peer);
    const lane *l = &lanes->by_peer[peer];
    return link && link->resumable && l->ahead_start == l->ahead_end;
}

uint64_t lane_peek(lane_set *lanes, int peer, const char **data) {
    return note_result(lanes, peer, resumable_peek(usable_link(lanes, peer), data), POLLIN);
}

void lane_consume(lane_set *lanes, int peer, uint64_t size) {
    resumable_consume(usable_link(lanes, peer), size);
}

int lane_has_input(lane_set *lanes, int peer) {
    lane *l = &lanes->by_peer[peer];
    if (l->ahead_start < l->ahead_end) return 1;
    if (!buffer_reserve(&l->read_ahead, READ_AHEAD_BYTES, lanes->control)) return 0;
    l->ahead_start = 0;
    l->ahead_end = (uint32_t)receive_from_link(lanes, peer, l->read_ahead.data, READ_AHEAD_BYTES);
    return l->ahead_end > 0;
}

uint64_t lane_receive(lane_set *lanes, int peer, void *data, uint64_t size) {
    lane *l = &lanes->by_peer[peer];
    int is_large = size >= READ_AHEAD_BYTES / 4;
    if (l->ahead_start == l->ahead_end && (is_large || lane_can_peek(lanes, peer)))
        return receive_from_link(lanes, peer, data, size);
    if (!lane_has_input(lanes, peer)) return 0;
    size = smaller(size, l->ahead_end - l->ahead_start);
    memcpy(data, l->read_ahead.data + l->ahead_start, size);
    l->ahead_start += (uint32_t)size;
    return size;
}

int lanes_prepare_wait(lane_set *lanes, struct pollfd *polls) {
    int count = 0;
    for (int i = 0; i < lanes->awaited_count; i++) {
        int peer = lanes->awaited_peers[i], awaited = lanes->by_peer[peer].awaited_events;
        kf_link *link = usable_link(lanes, peer);
        if (!link) continue;
        int events = kf_link_prepare_wait(link, !!(awaited & POLLIN), !!(awaited & POLLOUT));
        if (!events) return -1;
        polls[count++] = (struct pollfd){.fd = link_descriptor(link), .events = (short)events};
    }
    return count;
}

int lanes_share_core(const lane_set *lanes, int core) {
    kf_link *link = lanes->awaited_count ? usable_link(lanes, lanes->awaited_peers[0]) : NULL;
    return link && link_shares_core(link, core);
}
