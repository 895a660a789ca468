/* A round merges every rank's ballot and leaves the same result in `ours` on all of them.
 *
 * The members of a host gather on the board, member 0 of each host hops to the other hosts, and
 * the result is broadcast over the board. The pattern depends on no call's arguments, so ranks
 * that disagree still meet. If all ballots carry a payload of the same call, it is reduced too. */
#pragma once
#include "agreement/ballot.h"
#include "net/lane.h"
#include "reduce.h"
#include "shm/board.h"

typedef enum { NO_ROUND, GATHERING, HOPPING, BROADCASTING } round_phase;

/* Only the driver uses it. */
typedef struct {
    board_state *board;
    lane_set *lanes;
    engine_control *control;
    const kf_hop *hops;
    int hop_count, spans_hosts;
    kf_operand *operands; /* one for each member */
    ballot *ours, *theirs;

    round_phase phase;
    const kf_call *call;              /* whose payload it is */
    const kf_inline_payload *payload; /* or NULL */
    kf_inline_payload aside;          /* the payload of a round that is only about the call */
    const void *aside_input;
    void *aside_output;
    int hop;
    uint64_t sent, received; /* bytes, in this hop */
} round_state;

static inline int has_board(const round_state *r) { return r->board->member_count > 1; }

/* Whether another rank has begun a round that we have not joined. */
int round_is_pending(round_state *r);

/* Starts our ballot, with the call's payload unless `payload` is NULL. The caller may add entries
 * before round_begin. */
ballot *round_open_ballot(round_state *r, const kf_call *call, const kf_inline_payload *payload);

static inline void round_begin(round_state *r) {
    r->phase = GATHERING;
    if (has_board(r)) board_publish(r->board);
}

/* Begins a round about an agreed call, with another payload than the call's own. */
void round_begin_aside(round_state *r, const kf_call *call, const kf_inline_payload *payload,
                       const void *input, void *output);

/* Begins a round in which the two ranks that disagree on a call tell everyone what they passed. */
void round_begin_explanation(round_state *r, kf_call *call, int rank);
outcome round_advance(round_state *r);
