#include "net/executor.h"

#include <string.h>

#include "int8.h"
#include "reduce.h"

/* Small enough to stay in cache between the kernel's copy and our reduction. */
#define BOUNCE_BYTES 262144
/* Elements that a compressed step handles at once. They pass through `bounce`, even as float64. */
#define CHUNK (BOUNCE_BYTES / 8)
#define PACKED_CHUNK_BYTES ((uint64_t)CHUNK + CHUNK / KF_INT8_BLOCK * 8)

typedef struct {
    int step;
    uint64_t pass;
    uint32_t partial_bytes; /* of an element that has only partly moved */
    char partial[16];
    /* In a compressed plan, `partial_bytes` counts within the queue's chunk instead. */
    uint32_t packed_count; /* elements in that chunk, while it is being sent */
} queue_cursor;

typedef struct {
    executor_state *state;
    const kf_stage *stage;
    stage_arrays arrays;
    uint64_t *done;
} context;

static int type_of(const kf_stage *stage, int buffer) {
    if (buffer == KF_SCRATCH) return kf_partial_type(stage->input_type);
    return buffer == KF_INPUT ? stage->input_type : stage->output_type;
}

static char *locate(const context *x, int buffer, uint64_t offset, uint64_t element) {
    uint64_t size = kf_type_size(type_of(x->stage, buffer));
    if (buffer != KF_SCRATCH)
        return (buffer == KF_INPUT ? x->arrays.input : x->arrays.output) +
               (offset + element) * size;
    uint64_t depth = KF_SEGMENT_WINDOW * x->stage->plan->segment;
    return x->state->scratch.data + (offset + element % depth) * size;
}

static uint64_t end_of_pass(const kf_plan *plan, const queue_cursor *cursor) {
    return smaller(plan->steps[cursor->step].count, (cursor->pass + 1) * plan->segment);
}

/* Moves the cursor on to the next step with work left in its pass, or to -1. */
static void find_work(const kf_plan *plan, const uint64_t *done, queue_cursor *cursor, int head) {
    for (int wraps = 0; wraps < 2; wraps++, cursor->pass++, cursor->step = head)
        for (; cursor->step >= 0; cursor->step = plan->steps[cursor->step].next)
            if (done[cursor->step] < end_of_pass(plan, cursor)) return;
    cursor->step = -1;
}

int executor_begin(executor_state *s, const kf_stage *stage, void *residual) {
    const kf_plan *plan = stage->plan;
    uint64_t partial_size = kf_type_size(type_of(stage, KF_SCRATCH));
    uint64_t scratch_bytes = plan->scratch_count * partial_size;
    uint64_t packed_bytes = plan->is_compressed ? plan->queue_count * PACKED_CHUNK_BYTES : 0;
    uint64_t done_bytes = (uint64_t)plan->step_count * sizeof(uint64_t);
    engine_control *control = s->lanes->control;
    if (!buffer_reserve(&s->done, done_bytes, control) ||
        !buffer_reserve(&s->cursors, (uint64_t)plan->queue_count * sizeof(queue_cursor), control) ||
        !buffer_reserve(&s->scratch, scratch_bytes, control) ||
        !buffer_reserve(&s->packed, packed_bytes, control) ||
        !buffer_reserve(&s->bounce, BOUNCE_BYTES, control))
        return 0;
    if (done_bytes) memset(s->done.data, 0, done_bytes);
    for (int queue = 0; queue < plan->queue_count; queue++) {
        queue_cursor *cursor = (queue_cursor *)s->cursors.data + queue;
        *cursor = (queue_cursor){.step = plan->queue_heads[queue]};
        find_work(plan, (uint64_t *)s->done.data, cursor, cursor->step);
    }
    s->residual = residual;
    if (residual)
        s->residual += stage->output_offset_bytes / kf_type_size(stage->output_type) * partial_size;
    s->lowest_pass = 0;
    return 1;
}

void executor_free(executor_state *s) {
    buffer_free(&s->done);
    buffer_free(&s->cursors);
    buffer_free(&s->scratch);
    buffer_free(&s->bounce);
    buffer_free(&s->packed);
}

static uint64_t elements_allowed(const context *x, const queue_cursor *cursor) {
    const kf_plan *plan = x->stage->plan;
    const kf_step *step = &plan->steps[cursor->step];
    /* Scratch is a ring of segments, and the oldest may still be in use. */
    if (step->target == KF_SCRATCH && cursor->pass >= x->state->lowest_pass + KF_SEGMENT_WINDOW)
        return 0;
    uint64_t limit = end_of_pass(plan, cursor);
    for (int i = 0; i < step->dependency_count; i++)
        limit = smaller(limit, x->done[plan->dependencies[step->first_dependency + i]]);
    return limit - x->done[cursor->step];
}

static uint32_t divisor_for(const kf_stage *stage, const kf_step *step, int from) {
    return step->target == KF_OUTPUT && from != KF_OUTPUT ? stage->divisor : 1;
}

static void compute(const context *x, const kf_step *step, const char *incoming, uint64_t start,
                    uint64_t count) {
    const kf_stage *stage = x->stage;
    kf_operand operands[2];
    int operand_count = 0, incoming_first = step->action == KF_REDUCE && step->incoming_first;
    if (step->action != KF_RECEIVE)
        operands[operand_count++ + incoming_first] = (kf_operand){
            locate(x, step->source, step->source_offset, start), type_of(stage, step->source)};
    if (step->action != KF_COPY)
        operands[operand_count++ - incoming_first] =
            (kf_operand){incoming, type_of(stage, step->wire)};
    kf_reduce(locate(x, step->target, step->target_offset, start), type_of(stage, step->target),
              operands, operand_count, count, stage->op,
              divisor_for(stage, step, step->action == KF_COPY ? step->source : step->wire));
}

static int lands_in_place(const kf_stage *stage, const kf_step *step) {
    return step->action == KF_RECEIVE &&
           type_of(stage, step->wire) == type_of(stage, step->target) &&
           divisor_for(stage, step, step->wire) == 1;
}

/* Returns whether anything moved. A lane may stop in the middle of an element. */
static int advance_step(const context *x, queue_cursor *cursor, uint64_t allowed) {
    lane_set *lanes = x->state->lanes;
    const kf_step *step = &x->stage->plan->steps[cursor->step];
    uint64_t *done = &x->done[cursor->step], partial = cursor->partial_bytes, moved;
    if (step->action == KF_COPY) {
        compute(x, step, NULL, *done, allowed);
        *done += allowed;
        return 1;
    }
    uint64_t size =
        kf_type_size(type_of(x->stage, step->action == KF_SEND ? step->source : step->wire));
    if (step->action == KF_SEND) {
        const char *source = locate(x, step->source, step->source_offset, *done);
        moved = lane_send(lanes, step->peer, source + partial, allowed * size - partial);
    } else if (lands_in_place(x->stage, step)) {
        char *target = locate(x, step->target, step->target_offset, *done);
        moved = lane_receive(lanes, step->peer, target + partial, allowed * size - partial);
    } else if (!partial && lane_can_peek(lanes, step->peer)) {
        const char *incoming;
        if (!(moved = lane_peek(lanes, step->peer, &incoming))) return 0;
        uint64_t whole = smaller(moved / size, allowed);
        if (whole) compute(x, step, incoming, *done, whole);
        else memcpy(cursor->partial, incoming, moved);
        lane_consume(lanes, step->peer, moved = whole ? whole * size : moved);
    } else {
        char *bounce = x->state->bounce.data;
        moved = lane_receive(lanes, step->peer, bounce + partial,
                             smaller(allowed * size, BOUNCE_BYTES) - partial);
        uint64_t whole = (partial + moved) / size;
        memcpy(bounce, cursor->partial, partial);
        if (whole) compute(x, step, bounce, *done, whole);
        memcpy(cursor->partial, bounce + whole * size, (partial + moved) % size);
    }
    *done += (partial + moved) / size;
    cursor->partial_bytes = (uint32_t)((partial + moved) % size);
    return moved > 0;
}

static char *locate_residual(const context *x, const kf_step *step, uint64_t element) {
    uint64_t size = kf_type_size(type_of(x->stage, KF_SCRATCH));
    char *residual = x->state->residual;
    return residual ? residual + (step->residual_offset + element) * size : NULL;
}

static void pack_source(const context *x, const kf_step *step, char *packed, uint64_t start,
                        uint64_t count) {
    int type = type_of(x->stage, KF_SCRATCH), is_input = step->source == KF_INPUT;
    char *values = locate(x, step->source, step->source_offset, start);
    char *residual = is_input || step->action == KF_COPY ? locate_residual(x, step, start) : NULL;
    if (is_input) {
        kf_operand operands[] = {{values, x->stage->input_type}, {residual, type}};
        values = x->state->bounce.data;
        kf_reduce(values, type, operands, residual ? 2 : 1, count, KF_SUM, 1);
    }
    kf_pack(packed, values, residual, type, count);
}

/* Finishes a step as if the unpacked values had arrived from a peer's scratch. */
static void compute_unpacked(const context *x, kf_step step, const char *packed, uint64_t start,
                             uint64_t count) {
    int type = type_of(x->stage, KF_SCRATCH);
    char *values = x->state->bounce.data, *residual = locate_residual(x, &step, start);
    kf_unpack(values, packed, type, count);
    if (residual && step.action == KF_REDUCE && step.source == KF_INPUT) {
        kf_operand operands[] = {{values, type}, {residual, type}};
        kf_reduce(values, type, operands, 2, count, KF_SUM, 1);
    }
    if (step.action == KF_COPY) step.action = KF_RECEIVE;
    step.wire = KF_SCRATCH;
    compute(x, &step, values, start, count);
}

/* As advance_step. Counts grow by whole blocks of int8, so all ranks cut the same blocks. */
static int advance_compressed_step(const context *x, int queue, uint64_t allowed) {
    lane_set *lanes = x->state->lanes;
    queue_cursor *cursor = (queue_cursor *)x->state->cursors.data + queue;
    const kf_step *step = &x->stage->plan->steps[cursor->step];
    char *packed = x->state->packed.data + queue * PACKED_CHUNK_BYTES;
    int type = type_of(x->stage, KF_SCRATCH);
    uint64_t *done = &x->done[cursor->step], count = smaller(allowed, CHUNK);
    uint64_t partial = cursor->partial_bytes, moved = 1;
    if (step->action == KF_COPY) {
        pack_source(x, step, packed, *done, count);
        compute_unpacked(x, *step, packed, *done, count);
    } else if (step->action == KF_SEND) {
        if (!cursor->packed_count) {
            pack_source(x, step, packed, *done, count);
            cursor->packed_count = (uint32_t)count;
        }
        uint64_t bytes = kf_packed_bytes(type, cursor->packed_count);
        partial += moved = lane_send(lanes, step->peer, packed + partial, bytes - partial);
        count = partial == bytes ? cursor->packed_count : 0;
        if (count) partial = cursor->packed_count = 0;
    } else {
        uint64_t bytes = kf_packed_bytes(type, count);
        partial += moved = lane_receive(lanes, step->peer, packed + partial, bytes - partial);
        if (partial < bytes) count = partial / kf_packed_bytes(type, KF_INT8_BLOCK) * KF_INT8_BLOCK;
        if (count) {
            compute_unpacked(x, *step, packed, *done, count);
            bytes = kf_packed_bytes(type, count);
            memmove(packed, packed + bytes, partial -= bytes);
        }
    }
    *done += count;
    cursor->partial_bytes = (uint32_t)partial;
    return moved > 0;
}

outcome executor_advance(executor_state *s, const kf_stage *stage, stage_arrays arrays) {
    const kf_plan *plan = stage->plan;
    context x = {s, stage, arrays, (uint64_t *)s->done.data};
    uint64_t lowest_pass = UINT64_MAX;
    int moved = 0;
    for (int queue = 0; queue < plan->queue_count; queue++) {
        queue_cursor *cursor = (queue_cursor *)s->cursors.data + queue;
        if (cursor->step < 0) continue;
        uint64_t allowed = elements_allowed(&x, cursor);
        if (allowed && (plan->is_compressed ? advance_compressed_step(&x, queue, allowed)
                                            : advance_step(&x, cursor, allowed))) {
            moved = 1;
            find_work(plan, x.done, cursor, plan->queue_heads[queue]);
        }
        if (cursor->step >= 0) lowest_pass = smaller(lowest_pass, cursor->pass);
    }
    s->lowest_pass = lowest_pass;
    return lowest_pass == UINT64_MAX ? FINISHED : moved ? MOVED : BLOCKED;
}
