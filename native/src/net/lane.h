/* Lanes: the connections that the router lends to an engine, one for each peer.
 *
 * The engine moves their bytes itself. A hop to the router's loop would cost far more than a small
 * call, and while the script runs Python, that loop waits for the GIL after each system call.
 *
 * A lane that is not attached yet, or has failed, simply never moves. Whom to blame for a failure
 * is not decided here: a peer also closes its lanes when it gives up because of a third rank. */
#pragma once
#include <poll.h>

#include "common/buffer.h"

typedef struct lane {
    kf_link *_Atomic link;
    int awaited_events; /* POLLIN and POLLOUT */
    int has_failed, is_unsettled;
    struct lane *next_unsettled;
    work_buffer read_ahead;
    uint32_t ahead_start, ahead_end;
} lane;

/* Only the driver uses it, and the links, except that any thread may set a lane's `link`. */
typedef struct {
    engine_control *control;
    lane *by_peer;
    int *awaited_peers; /* whose lanes have not moved since lanes_clear_waits */
    int awaited_count;
    lane *unsettled; /* a list */
} lane_set;

/* The first two return the bytes moved. */
uint64_t lane_send(lane_set *lanes, int peer, const void *data, uint64_t size);
uint64_t lane_receive(lane_set *lanes, int peer, void *data, uint64_t size);
int lane_has_input(lane_set *lanes, int peer);

/* A resumable link has its input in a buffer, which can be used where it lies. A peek that returns
 * any bytes must be followed by lane_consume, with nothing else done on the lanes in between. */
int lane_can_peek(const lane_set *lanes, int peer);
uint64_t lane_peek(lane_set *lanes, int peer, const char **data);
void lane_consume(lane_set *lanes, int peer, uint64_t size);

/* Whether what has been sent would arrive even if the process exited now. */
int lanes_settle(lane_set *lanes);

static inline void lanes_clear_waits(lane_set *lanes) {
    while (lanes->awaited_count)
        lanes->by_peer[lanes->awaited_peers[--lanes->awaited_count]].awaited_events = 0;
}

/* Fills `polls` for the awaited lanes. Returns how many, or -1 if one can move now. */
int lanes_prepare_wait(lane_set *lanes, struct pollfd *polls);
/* Whether the first awaited peer last sent from this core. */
int lanes_share_core(const lane_set *lanes, int core);
