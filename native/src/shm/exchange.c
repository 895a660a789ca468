/* A collective among the members of one host, staged through the board a chunk at a time.
 *
 * There is a cell from each member to each other. The cell to itself holds what a member shares
 * with all. A reduced chunk goes back in the cells that its parts came in, and is taken one step
 * later, so each chunk costs a single wait and each cache line moves as seldom as it can. */
#include "engine/state.h"

/* An output this large would only push everything else out of the cache. */
#define STREAMED_OUTPUT_BYTES (8u << 20)
/* A piece stays in the nearest cache between being reduced and being copied back. */
#define PIECE_BYTES 8192

typedef struct {
    kf_engine *engine;
    const kf_stage *stage;
    const kf_exchange *exchange;
    stage_arrays arrays;
    int self, members, streams_output;
    uint64_t input_size, output_size;
} context;

static char *cell(const context *x, int from, int to, int steps_ahead) {
    return board_cell(x->engine, from, to, x->exchange->cell_bytes, steps_ahead);
}

static kf_span given(const context *x, int member, uint64_t index) {
    return chunk_of(x->exchange->send[member], x->exchange->chunk, index);
}

static kf_span taken(const context *x, int member, uint64_t index) {
    return chunk_of(x->exchange->receive[member], x->exchange->chunk, index);
}

static void give(const context *x, uint64_t index) {
    for (int member = 0; member < x->members; member++) {
        kf_span span = given(x, member, index);
        if (!span.count || (member == x->self) != (x->exchange->mode == KF_ALL_GATHER)) continue;
        char *target = cell(x, x->self, member, 1);
        const char *source = x->arrays.input + span.offset * x->input_size;
        uint64_t bytes = span.count * x->input_size;
        if (x->exchange->is_one_way)
            copy_for_others(&x->engine->exchange.give_timing, target, source, bytes);
        else copy_payload(target, source, bytes);
    }
}

static void write_output(const context *x, kf_span span, const char *source) {
    char *target = x->arrays.output + span.offset * x->output_size;
    if (x->streams_output) copy_streaming(target, source, span.count * x->output_size);
    else if (target != source) copy_payload(target, source, span.count * x->output_size);
}

static void take_own(const context *x, uint64_t index) {
    kf_span span = taken(x, x->self, index);
    if (!span.count) return;
    const char *source = x->arrays.input + given(x, x->self, index).offset * x->input_size;
    if (source != x->arrays.output + span.offset * x->output_size) write_output(x, span, source);
}

static void take(const context *x, uint64_t index) {
    int mode = x->exchange->mode;
    for (int turn = 1; turn < x->members; turn++) {
        int member = (x->self + turn) % x->members;
        kf_span span = taken(x, member, index);
        if (!span.count) continue;
        write_output(x, span,
                     mode == KF_ALL_REDUCE
                         ? cell(x, x->self, member, -1)
                         : cell(x, member, mode == KF_ALL_TO_ALL ? x->self : member, 0));
    }
}

/* Reduces `count` elements from `start` of this member's chunk. Returns where the result is. */
static const char *combine_piece(const context *x, uint64_t index, uint64_t start, uint64_t count) {
    kf_operand *operands = x->engine->operands;
    for (int member = 0; member < x->members; member++) {
        const char *part = member == x->self
                               ? x->arrays.input + given(x, member, index).offset * x->input_size
                               : cell(x, member, x->self, 0);
        operands[member] = (kf_operand){part + start * x->input_size, x->stage->input_type};
    }
    kf_span own = taken(x, x->self, index);
    char *target = own.count ? x->arrays.output + (own.offset + start) * x->output_size
                             : x->engine->exchange.spare.data;
    kf_reduce(target, x->stage->output_type, operands, x->members, count, x->stage->op,
              x->stage->divisor);
    return target;
}

static void combine(const context *x, uint64_t index) {
    uint64_t total = given(x, x->self, index).count;
    int returns = x->exchange->mode == KF_ALL_REDUCE, root = x->exchange->root;
    /* A wider result would overwrite parts that have not been read. */
    uint64_t piece =
        returns && x->input_size == x->output_size ? PIECE_BYTES / x->input_size : total;
    for (uint64_t start = 0; start < total; start += piece) {
        uint64_t count = smaller(piece, total - start);
        const char *result = combine_piece(x, index, start, count);
        for (int member = 0; returns && member < x->members; member++)
            if (member != x->self && (root < 0 || member == root))
                copy_payload(cell(x, member, x->self, 0) + start * x->output_size, result,
                             count * x->output_size);
    }
}

outcome exchange_advance(kf_engine *e, const kf_stage *stage, stage_arrays arrays, const call *c) {
    const kf_exchange *exchange = stage->exchange;
    exchange_state *s = &e->exchange;
    if (s->published && !board_all_published(e)) return BLOCKED;
    int moves_only = exchange->mode == KF_ALL_TO_ALL || exchange->mode == KF_ALL_GATHER;
    int returns = exchange->mode == KF_ALL_REDUCE;
    context x = {
        e,
        stage,
        exchange,
        arrays,
        e->setup.member,
        e->setup.member_count,
        moves_only && c->public.program->output_bytes >= STREAMED_OUTPUT_BYTES,
        kf_type_size(stage->input_type),
        kf_type_size(stage->output_type),
    };
    if (!s->published) {
        if (returns && exchange->root >= 0 && !reserve(e, &s->spare, exchange->cell_bytes))
            return BLOCKED;
        if (returns) board_keep_cells_at_home(e);
        give(&x, s->step);
        board_publish(e);
        s->published = 1;
        if (moves_only) take_own(&x, s->step);
        return MOVED;
    }
    if (moves_only) take(&x, s->step);
    else combine(&x, s->step);
    if (returns && s->step) take(&x, s->step - 1);
    if (!returns) board_turn_cells(e);
    s->published = 0;
    return ++s->step < exchange->chunks + (uint64_t)returns ? MOVED : FINISHED;
}
