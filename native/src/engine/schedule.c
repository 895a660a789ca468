/* Advances calls: each is proposed in rounds until every rank lists it, then run in agreed order.
 *
 * All ranks end calls in the same order. "It finished k calls" therefore says exactly which calls
 * can still complete without a rank that has left. */
#include "engine/state.h"

static void take_inbox(kf_engine *e) {
    atomic_store(&e->control.must_wake, 0);
    pthread_mutex_lock(&e->threads.lock);
    for (call *c; (c = queue_pop(&e->threads.inbox));) add_proposed(&e->driver, c);
    pthread_mutex_unlock(&e->threads.lock);
}

static void stop_every_call(kf_engine *e) {
    driver_state *d = &e->driver;
    direct_stop(&d->exchange);
    gpu_stop(e);
    for (call *c; (c = queue_pop(&d->agreed)) || (c = queue_pop(&d->proposed)) ||
                  (c = queue_pop(&d->backlog));)
        end_call(e, c, KF_STOPPED);
}

static outcome finish(kf_engine *e, int state) {
    call *c = queue_pop(&e->driver.agreed);
    c->public.order = atomic_load_explicit(&e->finished, memory_order_relaxed);
    atomic_store_explicit(&e->finished, c->public.order + 1, memory_order_relaxed);
    end_call(e, c, state);
    return MOVED;
}

static outcome advance_round(kf_engine *e) {
    outcome result = round_advance(&e->driver.round);
    if (result != FINISHED) return result;
    call *c = e->driver.agreed.head;
    if (!c) return accept_agreement(e);
    if (e->driver.round.ours->payload_key != c->public.key) return report_garbled(&e->control, -1);
    if (c->phase == MISMATCHED) return finish(e, KF_MISMATCHED);
    if (c->phase != ON_NCCL) c->phase = COMPUTED;
    return MOVED;
}

/* Takes the result of a kf_mirror function, and returns whether the call may go on. */
static int device_allows(kf_engine *e, int result) {
    if (result < 0) report_fault(&e->control, KF_DEVICE_FAULT, -1, -result);
    e->driver.awaits_device = result == 0;
    return result > 0;
}

static int is_loaded(kf_engine *e, const call *c, uint64_t row_bytes) {
    return !c->mirror || device_allows(e, kf_mirror_loaded(c->mirror, row_bytes));
}

static int store(kf_engine *e, const call *c, uint64_t row_bytes) {
    int result = c->mirror && row_bytes ? kf_mirror_store(c->mirror, row_bytes) : 0;
    return device_allows(e, result < 0 ? result : 1);
}

static outcome begin_stage(kf_engine *e, call *c) {
    const kf_program *program = c->public.program;
    if (program->inline_payload.count) {
        if (!is_loaded(e, c, UINT64_MAX)) return BLOCKED;
        /* Its payload missed the round that agreed on it, so it gets a round of its own. */
        round_open_ballot(&e->driver.round, &c->public, &program->inline_payload);
        round_begin(&e->driver.round);
    } else if (c->stage == program->stage_count) {
        if (c->background) return BLOCKED;
        c->phase = COMPUTED;
    } else {
        const kf_stage *stage = &program->stages[c->stage];
        if (c->background && (stage->plan || stage->waits_for_plan)) return BLOCKED;
        if (!is_loaded(e, c, stage->needed_bytes) ||
            !buffer_reserve(&e->driver.intermediate, program->intermediate_bytes, &e->control) ||
            (stage->plan && !executor_begin(&e->driver.executor, stage, c->public.residual)))
            return BLOCKED;
        e->driver.exchange.step = 0;
        if (stage->is_background) c->background = stage, c->stage++;
        else c->phase = RUNNING_STAGE;
    }
    return MOVED;
}

/* Looked up afresh each time, because a detached call changes its arrays midway. */
static char *array_of(kf_engine *e, const call *c, int buffer, uint64_t offset) {
    char *base = buffer == KF_INPUT    ? c->public.input
                 : buffer == KF_OUTPUT ? c->public.output
                                       : e->driver.intermediate.data;
    return base ? base + offset : NULL;
}

static stage_arrays arrays_of(kf_engine *e, const call *c, const kf_stage *stage) {
    return (stage_arrays){array_of(e, c, stage->input, stage->input_offset_bytes),
                          array_of(e, c, stage->output, stage->output_offset_bytes)};
}

static outcome advance_stage(kf_engine *e, call *c) {
    const kf_stage *stage = &c->public.program->stages[c->stage];
    stage_arrays arrays = arrays_of(e, c, stage);
    driver_state *d = &e->driver;
    int is_direct = c->offers & OFFERS_ARENA;
    outcome result = stage->plan ? executor_advance(&d->executor, stage, arrays)
                     : is_direct ? direct_advance(&d->exchange, stage, arrays, &c->public)
                                 : exchange_advance(&d->exchange, stage, arrays, &c->public);
    if (result != FINISHED) return result;
    c->stage++;
    c->phase = AGREED;
    return store(e, c, stage->final_bytes) ? MOVED : BLOCKED;
}

static outcome advance_call(kf_engine *e, call *c) {
    switch (c->phase) {
    case MISMATCHED:
        round_begin_explanation(&e->driver.round, &c->public, e->setup.rank);
        return MOVED;
    case AGREED:
        return c->public.gpu && !c->mirror ? gpu_begin(e, c) : begin_stage(e, c);
    case ON_NCCL: {
        outcome result = gpu_advance(e, c);
        if (result == FINISHED) c->phase = COMPUTED;
        return result == BLOCKED ? BLOCKED : MOVED;
    }
    case RUNNING_STAGE:
        return advance_stage(e, c);
    case COMPUTED:
        if (e->driver.lanes.unsettled && !lanes_settle(&e->driver.lanes)) return BLOCKED;
        if (!c->mirror) return finish(e, KF_DONE);
        if (!store(e, c, UINT64_MAX)) return BLOCKED;
        c->phase = STORING;
        /* fall through */
    default:
        if (!device_allows(e, kf_mirror_settled(c->mirror))) return BLOCKED;
        return finish(e, KF_DONE);
    }
}

static outcome advance_with_background(kf_engine *e, call *c) {
    outcome plan =
        executor_advance(&e->driver.executor, c->background, arrays_of(e, c, c->background));
    if (plan == FINISHED) c->background = NULL;
    return advance_call(e, c) == BLOCKED && plan == BLOCKED ? BLOCKED : MOVED;
}

outcome schedule_advance(kf_engine *e) {
    driver_state *d = &e->driver;
    lanes_clear_waits(&d->lanes);
    d->board.awaited = NO_MEMBER;
    d->awaits_device = 0;
    if (atomic_load(&e->control.must_wake)) take_inbox(e);
    uint64_t finished = atomic_load_explicit(&e->finished, memory_order_relaxed);
    if (finished >= atomic_load(&e->control.stop_after)) {
        stop_every_call(e);
        return FINISHED;
    }
    if (d->round.phase != NO_ROUND) return advance_round(e);
    call *c = d->agreed.head;
    if (c) return c->background ? advance_with_background(e, c) : advance_call(e, c);
    if (!d->proposed.head) return FINISHED;
    /* Proposing the same calls again is useless until another rank has new ones. */
    if (!d->has_new_calls && !round_is_pending(&d->round)) return BLOCKED;
    propose_calls(e);
    return MOVED;
}
