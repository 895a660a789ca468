/* Who drives the engine. One thread holds the role at a time.
 *
 * A caller that waits takes the role if it is free, so a blocking call involves no other thread.
 * Whoever gives the role up with calls left hands them to the worker, which starts on first need.
 */
#include <signal.h>

#include "state.h"

/* The call's owner may free it as soon as its state is stored. */
void end_call(kf_engine *e, call *c, int state) {
    pthread_mutex_lock(&e->lock);
    int watched = c->watched, awaited = c->awaited, orphaned = c->orphaned;
    e->open_calls--;
    atomic_store_explicit(&c->state, state, memory_order_release);
    pthread_mutex_unlock(&e->lock);
    if (orphaned) kf_call_free(&c->public);
    if (awaited) pthread_cond_broadcast(&e->call_ended);
    if (watched) signal_eventfd(e->setup.notifier);
}

/* Drives until `until` ends or, for the worker, until no call is left. */
static void drive(kf_engine *e, const call *until, uint64_t deadline) {
    for (unsigned moves = 0; !until || state_of(until) == KF_PENDING;) {
        outcome result = schedule_advance(e);
        if (result == FINISHED) return;
        if (result == MOVED) {
            e->blocked_since = 0;
            uint64_t progress = atomic_load_explicit(&e->progress, memory_order_relaxed);
            atomic_store_explicit(&e->progress, progress + 1, memory_order_relaxed);
        }
        /* Checked after advancing, which is what clears the claimant's call for attention. */
        if (atomic_load(&e->claimants)) return;
        if (result == MOVED ? ++moves % 64 == 0 && now_ns() >= deadline
                            : !wait_for_wants(e, deadline, !until))
            return;
    }
}

static int role_is_free(kf_engine *e) { return !e->driving && !atomic_load(&e->claimants); }

static void give_up_role(kf_engine *e) {
    e->driving = 0;
    if (atomic_load(&e->claimants)) pthread_cond_broadcast(&e->role_free);
}

static void *work(void *argument) {
    kf_engine *e = argument;
    pthread_setname_np(pthread_self(), "kungfu-engine");
    pthread_mutex_lock(&e->lock);
    while (!e->closing) {
        if (!e->open_calls || !role_is_free(e)) {
            pthread_cond_wait(&e->work_waiting, &e->lock);
            continue;
        }
        e->driving = 1;
        pthread_mutex_unlock(&e->lock);
        drive(e, NULL, UINT64_MAX);
        pthread_mutex_lock(&e->lock);
        give_up_role(e);
    }
    pthread_mutex_unlock(&e->lock);
    return NULL;
}

static int start_worker(kf_engine *e) {
    /* Signals must reach Python's threads, and a new thread inherits our mask. */
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&e->worker, NULL, work, e);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    e->has_worker = !error;
    return error;
}

/* Releases the lock. The worker is woken if there are more calls than the caller will see to. */
static void unlock_and_delegate(kf_engine *e, uint64_t own_calls) {
    int needed = e->open_calls > own_calls && role_is_free(e) && !e->closing;
    int error = needed && !e->has_worker ? start_worker(e) : 0;
    pthread_mutex_unlock(&e->lock);
    if (error) report_fault(e, KF_SYSTEM_FAULT, -1, error);
    else if (needed) pthread_cond_signal(&e->work_waiting);
}

void claim_role(kf_engine *e) {
    pthread_mutex_lock(&e->lock);
    atomic_fetch_add(&e->claimants, 1);
    call_for_attention(e);
    while (e->driving) pthread_cond_wait(&e->role_free, &e->lock);
    atomic_fetch_sub(&e->claimants, 1);
    e->driving = 1;
    pthread_mutex_unlock(&e->lock);
}

void release_role(kf_engine *e) {
    pthread_mutex_lock(&e->lock);
    give_up_role(e);
    unlock_and_delegate(e, 0);
}

void kf_submit(kf_engine *e, kf_call *public, uint64_t key, int background) {
    call *c = (call *)public;
    c->submitted = 1;
    pthread_mutex_lock(&e->lock);
    if (e->closing) {
        atomic_store(&c->state, KF_STOPPED);
    } else {
        c->unnamed = !key;
        public->key = key ? key : atomic_fetch_add(&e->unnamed, 1) + 1;
        queue_push(&e->inbox, c);
        e->open_calls++;
        call_for_attention(e);
    }
    unlock_and_delegate(e, background ? 0 : UINT64_MAX);
}

int kf_wait(kf_engine *e, kf_call *public, double seconds) {
    call *c = (call *)public;
    if (state_of(c) != KF_PENDING) return state_of(c);
    uint64_t deadline = now_ns() + (uint64_t)(seconds * 1e9);
    pthread_mutex_lock(&e->lock);
    if (role_is_free(e) && state_of(c) == KF_PENDING) {
        e->driving = 1;
        pthread_mutex_unlock(&e->lock);
        drive(e, c, deadline);
        pthread_mutex_lock(&e->lock);
        give_up_role(e);
        unlock_and_delegate(e, state_of(c) == KF_PENDING);
        return state_of(c);
    }
    struct timespec until = timespec_of(deadline);
    c->awaited = 1;
    while (state_of(c) == KF_PENDING && !pthread_cond_timedwait(&e->call_ended, &e->lock, &until)) {
    }
    pthread_mutex_unlock(&e->lock);
    return state_of(c);
}

int kf_watch(kf_engine *e, kf_call *public) {
    call *c = (call *)public;
    pthread_mutex_lock(&e->lock);
    c->watched = 1;
    unlock_and_delegate(e, 0);
    return state_of(c);
}
