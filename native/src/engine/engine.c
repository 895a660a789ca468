/* Makes, stops and frees an engine. */
#include "engine/state.h"

static void init_threads(thread_state *t) {
    pthread_mutex_init(&t->lock, NULL);
    pthread_cond_init(&t->role_free, NULL);
    init_monotonic_condition(&t->call_ended);
    init_monotonic_condition(&t->work_waiting);
}

/* Returns 0 if memory is short. */
static int init_driver(driver_state *d, const kf_setup *setup, engine_control *control) {
    size_t size = (size_t)setup->size, members = (size_t)setup->member_count;
    d->board = (board_state){
        .memory = setup->board,
        .self = setup->member,
        .member_count = setup->member_count,
        .doorbells = setup->doorbells,
    };
    d->round = (round_state){
        .board = &d->board,
        .lanes = &d->lanes,
        .control = control,
        .hops = setup->hops,
        .hop_count = setup->hop_count,
        .spans_hosts = members < size,
    };
    d->exchange = (exchange_state){.board = &d->board, .control = control, .arenas = setup->arenas};
    /* Streaming into a cell also sends its readers to main memory, which the timing misses. */
    d->exchange.send_timing.margin_percent = 50;
    d->lanes.control = control;
    d->executor.lanes = &d->lanes;
    return (d->listed = calloc(MAX_ENTRIES, sizeof *d->listed)) &&
           (d->sorted = calloc(MAX_ENTRIES, sizeof *d->sorted)) &&
           (d->polls = calloc(size + 1, sizeof *d->polls)) &&
           (d->lanes.by_peer = calloc(size, sizeof(lane))) &&
           (d->lanes.awaited_peers = calloc(size, sizeof(int))) &&
           (d->round.operands = calloc(members, sizeof(kf_operand))) &&
           (d->round.ours = calloc(1, MAX_BALLOT_BYTES)) &&
           (d->round.theirs = calloc(1, MAX_BALLOT_BYTES)) &&
           (d->exchange.operands = calloc(members, sizeof(kf_operand))) &&
           (d->exchange.views = calloc(members, sizeof(arena_view)));
}

kf_engine *kf_engine_new(const kf_setup *setup) {
    kf_engine *e = calloc(1, sizeof *e);
    if (!e) return NULL;
    e->setup = *setup;
    e->process = getpid();
    e->control = (engine_control){
        .stop_after = UINT64_MAX,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .doorbell = setup->doorbell,
        .notifier = setup->notifier,
    };
    init_threads(&e->threads);
    if (init_driver(&e->driver, setup, &e->control)) return e;
    kf_engine_free(e);
    return NULL;
}

void kf_engine_close(kf_engine *e) {
    thread_state *t = &e->threads;
    kf_engine_stop(e, 0);
    pthread_mutex_lock(&t->lock);
    int has_worker = t->has_worker;
    t->has_worker = 0;
    t->is_closing = 1;
    pthread_cond_signal(&t->work_waiting);
    pthread_mutex_unlock(&t->lock);
    claim_role(e);
    schedule_advance(e); /* ends every call */
    control_close(&e->control);
    buffer_free(&e->driver.intermediate);
    buffer_free(&e->driver.exchange.root_result);
    executor_free(&e->driver.executor);
    release_role(e);
    if (has_worker) pthread_join(t->worker, NULL);
}

/* The mutexes and conditions own no resources, and destroying them after a fork could block. */
void kf_engine_free(kf_engine *e) {
    driver_state *d = &e->driver;
    for (int peer = 0; d->lanes.by_peer && peer < e->setup.size; peer++)
        buffer_free(&d->lanes.by_peer[peer].read_ahead);
    free(e->threads.ended);
    free(d->gpu.words);
    free(d->listed);
    free(d->sorted);
    free(d->polls);
    free(d->lanes.by_peer);
    free(d->lanes.awaited_peers);
    free(d->round.operands);
    free(d->round.ours);
    free(d->round.theirs);
    free(d->exchange.operands);
    free(d->exchange.views);
    free(e);
}

void kf_engine_attach(kf_engine *e, int peer, kf_link *link) {
    atomic_store(&e->driver.lanes.by_peer[peer].link, link);
    control_wake(&e->control);
}

void kf_engine_stop(kf_engine *e, uint64_t finished) {
    pthread_mutex_lock(&e->control.lock);
    atomic_store(&e->control.stop_after, smaller(finished, atomic_load(&e->control.stop_after)));
    pthread_mutex_unlock(&e->control.lock);
    control_wake(&e->control);
}

kf_fault kf_engine_fault(kf_engine *e) {
    pthread_mutex_lock(&e->control.lock);
    kf_fault fault = e->control.fault;
    pthread_mutex_unlock(&e->control.lock);
    return fault;
}

uint64_t kf_engine_finished(kf_engine *e) { return atomic_load(&e->finished); }
uint64_t kf_engine_unnamed(kf_engine *e) { return atomic_load(&e->unnamed); }
uint64_t kf_engine_progress(kf_engine *e) { return atomic_load(&e->progress); }
