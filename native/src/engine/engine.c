/* Making, stopping and freeing an engine. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "engine/state.h"

kf_engine *kf_engine_new(const kf_setup *setup) {
    kf_engine *e = calloc(1, sizeof *e);
    if (!e) return NULL;
    size_t size = (size_t)setup->size, members = (size_t)setup->member_count;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->call_ended, &monotonic);
    pthread_cond_init(&e->role_free, NULL);
    pthread_cond_init(&e->work_waiting, &monotonic);
    pthread_condattr_destroy(&monotonic);
    e->setup = *setup;
    e->process = getpid();
    /* Streaming into a cell also sends its readers to main memory, which the timing misses. */
    e->exchange.give_timing.margin_percent = 50;
    atomic_init(&e->stop_after, UINT64_MAX);
    if ((e->lanes = calloc(size, sizeof *e->lanes)) &&
        (e->wants.lanes = calloc(size, sizeof *e->wants.lanes)) &&
        (e->polls = calloc(size + 1, sizeof *e->polls)) &&
        (e->arenas = calloc(members, sizeof *e->arenas)) &&
        (e->operands = calloc(members, sizeof *e->operands)) &&
        (e->exchange.inputs = calloc(members, sizeof *e->exchange.inputs)) &&
        (e->exchange.outputs = calloc(members, sizeof *e->exchange.outputs)) &&
        (e->listed = calloc(MAX_ENTRIES, sizeof *e->listed)) &&
        (e->round.ours = calloc(1, MAX_BALLOT_BYTES)) &&
        (e->round.theirs = calloc(1, MAX_BALLOT_BYTES)))
        return e;
    kf_engine_free(e);
    return NULL;
}

static void release(growing *memory) {
    free(memory->data);
    *memory = (growing){0};
}

/* The contents are lost when it grows. */
int reserve(kf_engine *e, growing *memory, uint64_t bytes) {
    if (bytes <= memory->bytes) return 1;
    release(memory);
    if (posix_memalign((void **)&memory->data, 64, bytes)) {
        report_fault(e, KF_SYSTEM_FAULT, -1, ENOMEM);
        return 0;
    }
    memory->bytes = bytes;
    return 1;
}

void kf_engine_close(kf_engine *e) {
    kf_engine_stop(e, 0);
    pthread_mutex_lock(&e->lock);
    int has_worker = e->has_worker;
    e->has_worker = 0;
    e->closing = 1;
    pthread_cond_signal(&e->work_waiting);
    pthread_mutex_unlock(&e->lock);
    claim_role(e);
    schedule_advance(e);
    for (int member = 0; member < e->setup.member_count; member++) {
        if (e->arenas[member].base) munmap((void *)e->arenas[member].base, e->arenas[member].bytes);
        e->arenas[member] = (arena_view){0};
    }
    release(&e->carry);
    release(&e->exchange.spare);
    release(&e->executor.done);
    release(&e->executor.cursors);
    release(&e->executor.scratch);
    release(&e->executor.bounce);
    release_role(e);
    if (has_worker) pthread_join(e->worker, NULL);
}

/* The mutex and conditions own no resources, and destroying them in a forked child could block. */
void kf_engine_free(kf_engine *e) {
    for (int peer = 0; e->lanes && peer < e->setup.size; peer++) free(e->lanes[peer].ahead);
    free(e->lanes);
    free(e->wants.lanes);
    free(e->polls);
    free(e->arenas);
    free(e->operands);
    free(e->exchange.inputs);
    free(e->exchange.outputs);
    free(e->listed);
    free(e->round.ours);
    free(e->round.theirs);
    free(e);
}

void kf_engine_attach(kf_engine *e, int peer, kf_link *link) {
    atomic_store(&e->lanes[peer].link, link);
    call_for_attention(e);
}

void kf_engine_stop(kf_engine *e, uint64_t finished) {
    pthread_mutex_lock(&e->lock);
    atomic_store(&e->stop_after, smaller(finished, atomic_load(&e->stop_after)));
    call_for_attention(e);
    pthread_mutex_unlock(&e->lock);
}

void report_fault(kf_engine *e, int kind, int peer, int code) {
    pthread_mutex_lock(&e->lock);
    /* A fault that stops the engine must be the one that is explained. */
    if (e->fault.kind == KF_NO_FAULT || (e->fault.kind == KF_LANE_FAULT && kind != KF_LANE_FAULT))
        e->fault = (kf_fault){kind, peer, code};
    pthread_mutex_unlock(&e->lock);
    if (kind != KF_LANE_FAULT) kf_engine_stop(e, 0);
    signal_eventfd(e->setup.notifier);
}

outcome report_garbled(kf_engine *e, int peer) {
    report_fault(e, KF_PROTOCOL_FAULT, peer, 0);
    return BLOCKED;
}

kf_fault kf_engine_fault(kf_engine *e) {
    pthread_mutex_lock(&e->lock);
    kf_fault fault = e->fault;
    pthread_mutex_unlock(&e->lock);
    return fault;
}

uint64_t kf_engine_finished(kf_engine *e) { return atomic_load(&e->finished); }
uint64_t kf_engine_unnamed(kf_engine *e) { return atomic_load(&e->unnamed); }
uint64_t kf_engine_progress(kf_engine *e) { return atomic_load(&e->progress); }
