/* Runs an agreed call on GPU arrays: on NCCL if every rank has offered that, else on a mirror. */
#pragma once
#include "cuda/turns.h"
#include "engine/call.h"

/* Each step that ends in -ED follows a round, whose result is in `words`. */
typedef enum {
    NO_STEP, ARRIVED, NUMBERED, AWAITING_TURN, INTRODUCED, CONNECTING, VOTED, POSTING, LAUNCHING,
    FINISHING
} nccl_step;

/* Only the driver uses it. */
typedef struct {
    kf_communicator *communicator; /* once all ranks have offered theirs */
    int verdict;
    nccl_step step;
    launch_turn turn;
    uint64_t *words; /* what this rank puts in a round, and then the largest of all ranks' */
    uint64_t connect_deadline, next_vote;
} gpu_state;

/* Takes the call to ON_NCCL, or gives it a mirror. */
outcome gpu_begin(kf_engine *e, call *c);
/* FINISHED once its kernel is on the stream. */
outcome gpu_advance(kf_engine *e, call *c);
void gpu_stop(kf_engine *e);
