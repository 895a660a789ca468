/* Runs a stage among the members of one host: through the board, or directly between arenas. */
#pragma once
#include "common/buffer.h"
#include "kernels/copy.h"
#include "reduce.h"
#include "shm/board.h"

/* Our read-only mapping of a member's arena. */
typedef struct {
    const char *base;
    uint64_t bytes;
    const char *input, *output; /* the member's arrays in this stage */
} arena_view;

/* Only the driver uses it. */
typedef struct {
    board_state *board;
    engine_control *control;
    kf_operand *operands; /* one for each member */
    uint64_t step;        /* of this stage, so the driver zeroes it before each */
    /* Through the board. */
    int has_sent;            /* this step's chunk */
    work_buffer root_result; /* a chunk that we reduce for the root alone */
    copy_timing send_timing;
    /* Directly. */
    const int *arenas;
    arena_view *views; /* one for each member */
    int is_exposed;    /* others may be reading our arrays */
    copy_timing receive_timing;
} exchange_state;

static inline kf_span chunk_of(kf_span span, uint64_t chunk, uint64_t index) {
    uint64_t start = smaller(span.count, index * chunk);
    return (kf_span){span.offset + start, smaller(chunk, span.count - start)};
}

outcome exchange_advance(exchange_state *s, const kf_stage *stage, stage_arrays arrays,
                         const kf_call *call);
outcome direct_advance(exchange_state *s, const kf_stage *stage, stage_arrays arrays,
                       const kf_call *call);
/* Tells members that still read our arrays that these no longer hold, and unmaps theirs. */
void direct_stop(exchange_state *s);
