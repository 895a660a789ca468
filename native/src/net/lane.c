/* The engine's use of the connections that the router lends it.
 *
 * A lane that is not attached yet, or has failed, simply never moves. Whom to blame for a failure
 * is not decided here: a peer also closes its lanes when it gives up because of a third rank. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "engine/state.h"

static kf_link *usable_link(kf_engine *e, int peer) {
    lane *l = &e->lanes[peer];
    return l->failed ? NULL : atomic_load(&l->link);
}

static uint64_t note_result(kf_engine *e, int peer, int64_t result, int direction) {
    lane *l = &e->lanes[peer];
    if (result > 0) return (uint64_t)result;
    if (result < 0) {
        l->failed = 1;
        report_fault(e, KF_LANE_FAULT, peer, (int)-result);
    } else {
        if (!l->wanted) e->wants.lanes[e->wants.lane_count++] = peer;
        l->wanted |= direction;
    }
    return 0;
}

uint64_t lane_send(kf_engine *e, int peer, const void *data, uint64_t size) {
    kf_link *link = usable_link(e, peer);
    return link ? note_result(e, peer, kf_link_send(link, data, size), POLLOUT) : 0;
}

static uint64_t receive_from_link(kf_engine *e, int peer, void *data, uint64_t size) {
    kf_link *link = usable_link(e, peer);
    return link ? note_result(e, peer, kf_link_receive(link, data, size), POLLIN) : 0;
}

int lane_has_input(kf_engine *e, int peer) {
    lane *l = &e->lanes[peer];
    if (l->ahead_start < l->ahead_end) return 1;
    if (!l->ahead && !(l->ahead = malloc(READ_AHEAD_BYTES))) {
        report_fault(e, KF_SYSTEM_FAULT, -1, ENOMEM);
        return 0;
    }
    l->ahead_start = 0;
    l->ahead_end = (uint32_t)receive_from_link(e, peer, l->ahead, READ_AHEAD_BYTES);
    return l->ahead_end > 0;
}

uint64_t lane_receive(kf_engine *e, int peer, void *data, uint64_t size) {
    lane *l = &e->lanes[peer];
    if (l->ahead_start == l->ahead_end && size >= READ_AHEAD_BYTES / 4)
        return receive_from_link(e, peer, data, size);
    if (!lane_has_input(e, peer)) return 0;
    size = smaller(size, l->ahead_end - l->ahead_start);
    memcpy(data, l->ahead + l->ahead_start, size);
    l->ahead_start += (uint32_t)size;
    return size;
}
