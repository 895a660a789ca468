/* Runs a stage among the members of one host: through the board, or directly between arenas. */
#pragma once
#include "common/buffer.h"
#include "kernels/copy.h"
#include "reduce.h"
#include "shm/board.h"

/* A piece stays in the nearest cache between being reduced and being copied to the others. */
#define PIECE_BYTES 8192

/* Our mapping of a member's arena. */
typedef struct {
    char *base;
    uint64_t bytes;
    char *input, *output; /* the member's arrays in this stage */
} arena_view;

/* The part of our output that other members may be writing. */
typedef struct {
    kf_shared_array *array; /* or NULL, outside a stage */
    char *start;
    uint64_t bytes;
} exposed_output;

/* Only the driver uses it. */
typedef struct {
    board_state *board;
    engine_control *control;
    kf_operand *operands; /* one for each member */
    uint64_t step;        /* of this stage, so the driver zeroes it before each */
    int has_sent;         /* all that we have for this step */
    /* Through the board. */
    work_buffer root_result; /* a chunk that we reduce for the root alone */
    copy_timing send_timing;
    /* Directly. */
    const int *arenas;
    arena_view *views; /* one for each member */
    exposed_output exposed;
} exchange_state;

static inline kf_span chunk_of(kf_span span, uint64_t chunk, uint64_t index) {
    uint64_t start = smaller(span.count, index * chunk);
    return (kf_span){span.offset + start, smaller(chunk, span.count - start)};
}

outcome exchange_advance(exchange_state *s, const kf_stage *stage, stage_arrays arrays,
                         const kf_call *call);
outcome direct_advance(exchange_state *s, const kf_stage *stage, stage_arrays arrays,
                       const kf_call *call);
/* Takes our arrays away from members that still use them, and unmaps theirs. */
void direct_stop(exchange_state *s);
