/* The life of a call: proposed in rounds until every rank lists it, then run in the agreed order.
 *
 * All ranks end calls in the same order. "It finished k calls" therefore says exactly which calls
 * can still complete without a rank that has left. */
#include <stdlib.h>

#include "engine/state.h"

static void take_inbox(kf_engine *e) {
    atomic_store(&e->attention, 0);
    pthread_mutex_lock(&e->lock);
    for (call *c; (c = queue_pop(&e->inbox));) {
        queue_push(&e->proposed, c);
        e->has_news = 1;
    }
    pthread_mutex_unlock(&e->lock);
}

static void stop_every_call(kf_engine *e) {
    if (e->exchange.exposed) board_withdraw(e);
    e->exchange.exposed = 0;
    for (call *c; (c = queue_pop(&e->agreed)) || (c = queue_pop(&e->proposed));)
        end_call(e, c, KF_STOPPED);
}

static int by_position(const void *a, const void *b) {
    return (int)(*(call *const *)a)->position - (int)(*(call *const *)b)->position;
}

static int is_rank(kf_engine *e, int rank) { return (unsigned)rank < (unsigned)e->setup.size; }

/* Whether merging our entry for the call with others could have given this one. */
static int is_possible(kf_engine *e, const call *c, const ballot_entry *entry) {
    if (entry->position >= MAX_ENTRIES) return 0;
    if (entry->dissenter != -1)
        return is_rank(e, entry->rank) && is_rank(e, entry->dissenter) &&
               entry->rank != entry->dissenter;
    return entry->digest == c->public.program->digest && (!entry->shared || is_shared(c));
}

static outcome accept_agreement(kf_engine *e) {
    const ballot *result = e->round.ours;
    const ballot_entry *entries = ballot_entries(result);
    uint32_t count = 0;
    for (uint32_t i = 0; i < e->listed_count && count < result->entry_count; i++) {
        call *c = e->listed[i];
        const ballot_entry *entry = &entries[count];
        if (c->public.key != entry->key) continue;
        if (!is_possible(e, c, entry)) break;
        c->phase = entry->dissenter >= 0            ? DISPUTED
                   : entry->key == result->ride_key ? COMPUTED
                                                    : AGREED;
        c->position = entry->position;
        c->direct = (int)entry->shared;
        c->public.ranks[0] = entry->rank;
        c->public.ranks[1] = entry->dissenter;
        atomic_store_explicit(&c->agreed, 1, memory_order_relaxed);
        note_agreement(e->setup.recorder, &c->note);
        e->listed[count++] = c;
    }
    /* A payload that came through has been written to the rider's output. */
    if (count < result->entry_count || (result->ride_key && e->round.rider->phase != COMPUTED))
        return report_garbled(e, -1);
    if (!count) return MOVED;
    call_queue waiting = {0};
    for (call *c; (c = queue_pop(&e->proposed));)
        if (c->phase == PROPOSED) queue_push(&waiting, c);
    e->proposed = waiting;
    e->has_news |= e->has_unlisted;
    if (count > 1) qsort(e->listed, count, sizeof *e->listed, by_position);
    for (uint32_t i = 0; i < count; i++) queue_push(&e->agreed, e->listed[i]);
    return MOVED;
}

static outcome finish(kf_engine *e, int state) {
    call *c = queue_pop(&e->agreed);
    c->public.order = atomic_load_explicit(&e->finished, memory_order_relaxed);
    atomic_store_explicit(&e->finished, c->public.order + 1, memory_order_relaxed);
    end_call(e, c, state);
    return MOVED;
}

static outcome advance_round(kf_engine *e) {
    outcome result = round_advance(e);
    if (result != FINISHED) return result;
    call *c = e->agreed.head;
    if (!c) return accept_agreement(e);
    if (e->round.ours->ride_key != c->public.key) return report_garbled(e, -1);
    if (c->phase == DISPUTED) return finish(e, KF_MISMATCHED);
    c->phase = COMPUTED;
    return MOVED;
}

/* Takes the result of a kf_mirror function, and returns whether the call may go on. */
static int device_allows(kf_engine *e, int result) {
    if (result < 0) report_fault(e, KF_DEVICE_FAULT, -1, -result);
    e->wants.device = result == 0;
    return result > 0;
}

static int is_loaded(kf_engine *e, const call *c, uint64_t row_bytes) {
    return !c->public.mirror || device_allows(e, kf_mirror_loaded(c->public.mirror, row_bytes));
}

static int store(kf_engine *e, const call *c, uint64_t row_bytes) {
    int result = c->public.mirror && row_bytes ? kf_mirror_store(c->public.mirror, row_bytes) : 0;
    return device_allows(e, result < 0 ? result : 1);
}

static outcome begin_stage(kf_engine *e, call *c) {
    const kf_program *program = c->public.program;
    if (program->inline_payload.count) {
        if (!is_loaded(e, c, UINT64_MAX)) return BLOCKED;
        round_begin_ride(e, c);
    } else if (c->stage == program->stage_count) {
        c->phase = COMPUTED;
    } else {
        const kf_stage *stage = &program->stages[c->stage];
        if (!is_loaded(e, c, stage->needed_bytes) || !reserve(e, &e->carry, program->intermediate_bytes) ||
            (stage->plan && !executor_begin(e, stage)))
            return BLOCKED;
        e->exchange.step = 0;
        c->phase = RUNNING_STAGE;
    }
    return MOVED;
}

/* Looked up afresh each time, because a detached call changes its arrays midway. */
static char *array_of(kf_engine *e, const call *c, int buffer, uint64_t offset) {
    char *base = buffer == KF_INPUT    ? c->public.input
                 : buffer == KF_OUTPUT ? c->public.output
                                       : e->carry.data;
    return base ? base + offset : NULL;
}

static outcome advance_stage(kf_engine *e, call *c) {
    const kf_stage *stage = &c->public.program->stages[c->stage];
    stage_arrays arrays = {array_of(e, c, stage->input, stage->input_offset_bytes),
                           array_of(e, c, stage->output, stage->output_offset_bytes)};
    outcome result = stage->plan ? executor_advance(e, stage, arrays)
                     : c->direct ? direct_advance(e, stage, arrays, c)
                                 : exchange_advance(e, stage, arrays, c);
    if (result != FINISHED) return result;
    c->stage++;
    c->phase = AGREED;
    return store(e, c, stage->final_bytes) ? MOVED : BLOCKED;
}

static outcome advance_call(kf_engine *e, call *c) {
    switch (c->phase) {
    case DISPUTED:
        round_begin_explanation(e, c);
        return MOVED;
    case AGREED:
        return begin_stage(e, c);
    case RUNNING_STAGE:
        return advance_stage(e, c);
    case COMPUTED:
        if (!store(e, c, UINT64_MAX)) return BLOCKED;
        c->phase = STORING;
        /* fall through */
    default:
        if (c->public.mirror && !device_allows(e, kf_mirror_settled(c->public.mirror)))
            return BLOCKED;
        return finish(e, KF_DONE);
    }
}

outcome schedule_advance(kf_engine *e) {
    while (e->wants.lane_count) e->lanes[e->wants.lanes[--e->wants.lane_count]].wanted = 0;
    e->wants.member = e->wants.device = 0;
    if (atomic_load(&e->attention)) take_inbox(e);
    if (atomic_load_explicit(&e->finished, memory_order_relaxed) >= atomic_load(&e->stop_after)) {
        stop_every_call(e);
        return FINISHED;
    }
    if (e->round.phase != NO_ROUND) return advance_round(e);
    if (e->agreed.head) return advance_call(e, e->agreed.head);
    if (!e->proposed.head) return FINISHED;
    if (!round_is_wanted(e)) return BLOCKED;
    round_begin_agreement(e);
    return MOVED;
}
