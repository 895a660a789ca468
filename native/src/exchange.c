/* A collective among the members of one host, staged through the board a chunk at a time.
 *
 * There is a cell from each member to each other. The cell to itself holds what a member shares
 * with all. A reduced chunk is shared one step later, so each chunk costs a single wait. */
#include <string.h>

#include "state.h"

static void give(kf_engine *e, const kf_stage *stage, const char *input, uint64_t index) {
    const kf_exchange *x = stage->exchange;
    uint64_t size = kf_type_size(stage->input_type);
    for (int member = 0; member < e->setup.members; member++) {
        if ((member == e->setup.member) != (x->mode == KF_SHARE)) continue;
        kf_span span = chunk_of(x->give[member], x->chunk, index);
        if (span.count)
            memcpy(board_cell(e, e->setup.member, member, x->cell_bytes, 1),
                   input + span.offset * size, span.count * size);
    }
}

static void take_own(kf_engine *e, const kf_stage *stage, stage_arrays arrays, uint64_t index) {
    const kf_exchange *x = stage->exchange;
    uint64_t size = kf_type_size(stage->input_type);
    kf_span from = chunk_of(x->give[e->setup.member], x->chunk, index);
    kf_span to = chunk_of(x->take[e->setup.member], x->chunk, index);
    if (!to.count) return;
    char *target = arrays.output + to.offset * size, *source = arrays.input + from.offset * size;
    if (target != source) memcpy(target, source, to.count * size);
}

static void take(kf_engine *e, const kf_stage *stage, char *output, uint64_t index) {
    const kf_exchange *x = stage->exchange;
    uint64_t size = kf_type_size(stage->output_type);
    int self = e->setup.member;
    for (int turn = 1; turn < e->setup.members; turn++) {
        int member = (self + turn) % e->setup.members;
        kf_span span = chunk_of(x->take[member], x->chunk, index);
        const char *source =
            board_cell(e, member, x->mode == KF_DEAL ? self : member, x->cell_bytes, 0);
        if (span.count) memcpy(output + span.offset * size, source, span.count * size);
    }
}

static void combine(kf_engine *e, const kf_stage *stage, stage_arrays arrays, uint64_t index) {
    const kf_exchange *x = stage->exchange;
    int self = e->setup.member;
    kf_span from = chunk_of(x->give[self], x->chunk, index);
    kf_span to = chunk_of(x->take[self], x->chunk, index);
    if (!from.count) return;
    for (int member = 0; member < e->setup.members; member++)
        e->operands[member] =
            (kf_operand){board_cell(e, member, self, x->cell_bytes, 0), stage->input_type};
    e->operands[self].data = arrays.input + from.offset * kf_type_size(stage->input_type);
    uint64_t size = kf_type_size(stage->output_type);
    char *shared = board_cell(e, self, self, x->cell_bytes, 1);
    char *target = to.count ? arrays.output + to.offset * size : shared;
    kf_reduce(target, stage->output_type, e->operands, e->setup.members, from.count, stage->op,
              stage->divisor);
    if (to.count && x->mode == KF_COMBINE_SHARE) memcpy(shared, target, to.count * size);
}

outcome exchange_advance(kf_engine *e, const kf_stage *stage, stage_arrays arrays) {
    const kf_exchange *x = stage->exchange;
    exchange_state *s = &e->exchange;
    int moves_only = x->mode == KF_DEAL || x->mode == KF_SHARE;
    if (!s->published) {
        give(e, stage, arrays.input, s->step);
        board_publish(e);
        s->published = 1;
        if (moves_only) take_own(e, stage, arrays, s->step);
        return MOVED;
    }
    if (!board_all_published(e)) return BLOCKED;
    if (moves_only) {
        take(e, stage, arrays.output, s->step);
    } else {
        if (x->mode == KF_COMBINE_SHARE && s->step) take(e, stage, arrays.output, s->step - 1);
        combine(e, stage, arrays, s->step);
    }
    s->published = 0;
    return ++s->step < x->chunks + (x->mode == KF_COMBINE_SHARE) ? MOVED : FINISHED;
}
