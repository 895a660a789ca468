/* The engine's own record of a call, and queues of calls. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>

#include "agreement/ballot.h"

typedef enum { PROPOSED, AGREED, MISMATCHED, RUNNING_STAGE, ON_NCCL, COMPUTED, STORING } call_phase;

/* It is its submitter's until it is submitted, and again once `state` is not KF_PENDING. */
typedef struct call {
    kf_call public;
    /* Any thread may read these. */
    _Atomic int state, is_submitted, is_agreed;
    /* Under `threads.lock`. Whom to tell of its end: the loop or a waiter. We free an orphan. */
    uint64_t watch_token; /* or 0 */
    int is_awaited, is_orphaned;
    kf_recorded_call record; /* but `agreed_ns` is the driver's */
    /* The driver's. */
    int is_unnamed, is_first_agreed, stage;
    call_phase phase;
    uint32_t position, offers; /* as in ballot_entry, once it is agreed */
    const kf_stage *background; /* a plan that is still running, or NULL */
    kf_mirror *mirror;
    char *private_copy;
    struct call *next; /* guarded like the queue that holds it */
} call;

typedef struct {
    call *head, *tail;
} call_queue;

static inline void queue_push(call_queue *queue, call *c) {
    c->next = NULL;
    *(queue->head ? &queue->tail->next : &queue->head) = c;
    queue->tail = c;
}

static inline call *queue_pop(call_queue *queue) {
    call *c = queue->head;
    if (c) queue->head = c->next;
    return c;
}

static inline int state_of(const call *c) {
    return atomic_load_explicit(&c->state, memory_order_acquire);
}

static inline uint32_t own_offers(const call *c) {
    if (c->public.gpu) return c->public.gpu->communicator ? OFFERS_NCCL : 0;
    return c->public.shared_input && c->public.shared_output ? OFFERS_ARENA : 0;
}
