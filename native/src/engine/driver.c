/* Who drives the engine. One thread holds the role at a time.
 *
 * A caller that waits takes the role if it is free, so a blocking call involves no other thread.
 * Whoever gives the role up with calls left hands them to the worker, which starts on first need.
 * The main thread also takes the role from the worker: its core would otherwise stand idle.
 */
#include <signal.h>
#include <sys/syscall.h>

#include "engine/state.h"

/* A caller that has waited for one of many calls is probably about to wait for the next. The worker
 * stays away for this long, or the role would change hands twice for each. */
#define STAND_BY_NS 300000

/* The call's owner may free it as soon as its state is stored. */
void end_call(kf_engine *e, call *c, int state) {
    pthread_mutex_lock(&e->lock);
    int watched = c->watched, awaited = c->awaited, orphaned = c->orphaned;
    e->open_calls--;
    if (e->blocking == c) e->blocking = NULL;
    if (e->setup.recorder) kf_record_end(e->setup.recorder, &c->note, state);
    atomic_store_explicit(&c->state, state, memory_order_release);
    pthread_mutex_unlock(&e->lock);
    if (orphaned) kf_call_free(&c->public);
    if (awaited) pthread_cond_broadcast(&e->call_ended);
    if (watched) signal_eventfd(e->setup.notifier);
}

/* Drives until `until` ends or, for the worker, until no call is left. */
static void drive(kf_engine *e, const call *until, uint64_t nanoseconds) {
    uint64_t deadline = 0;
    for (unsigned turn = 1; !until || state_of(until) == KF_PENDING; turn++) {
        outcome result = schedule_advance(e);
        if (result == FINISHED) return;
        if (result == MOVED) {
            e->blocked_since = 0;
            uint64_t progress = atomic_load_explicit(&e->progress, memory_order_relaxed);
            atomic_store_explicit(&e->progress, progress + 1, memory_order_relaxed);
        }
        /* Checked after advancing, which is what clears the claimant's call for attention. */
        if (atomic_load(&e->claimants)) return;
        /* Reading the clock takes as long as a turn, and most small calls never need to. */
        if (turn % 32 && (result == MOVED || (!deadline && !e->setup.oversubscribed))) continue;
        uint64_t now = now_ns();
        if (!deadline) deadline = now + nanoseconds;
        if (now >= deadline || (result == BLOCKED && !wait_for_wants(e, now, deadline, !until)))
            return;
    }
}

static int role_is_free(kf_engine *e) { return !e->driving && !atomic_load(&e->claimants); }

static void give_up_role(kf_engine *e) {
    e->driving = NOBODY;
    if (atomic_load(&e->claimants)) pthread_cond_broadcast(&e->role_free);
}

static void *work(void *argument) {
    kf_engine *e = argument;
    pthread_setname_np(pthread_self(), "kungfu-engine");
    ask_for_short_time_slices();
    pthread_mutex_lock(&e->lock);
    while (!e->closing) {
        if (e->open_calls && now_ns() < e->stand_by_until) {
            struct timespec until = timespec_of(e->stand_by_until);
            e->standing_by = 1;
            pthread_cond_timedwait(&e->work_waiting, &e->lock, &until);
            e->standing_by = 0;
            continue;
        }
        if (!e->open_calls || !role_is_free(e)) {
            pthread_cond_wait(&e->work_waiting, &e->lock);
            continue;
        }
        e->driving = WORKER;
        pthread_mutex_unlock(&e->lock);
        drive(e, NULL, UINT64_MAX / 2);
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
    int must_wake = needed && !e->standing_by;
    int error = needed && !e->has_worker ? start_worker(e) : 0;
    pthread_mutex_unlock(&e->lock);
    if (error) report_fault(e, KF_SYSTEM_FAULT, -1, error);
    else if (must_wake) pthread_cond_signal(&e->work_waiting);
}

/* Called with the lock held, and releases it. */
static void take_role(kf_engine *e) {
    if (!role_is_free(e)) {
        atomic_fetch_add(&e->claimants, 1);
        call_for_attention(e);
        while (e->driving) pthread_cond_wait(&e->role_free, &e->lock);
        atomic_fetch_sub(&e->claimants, 1);
    }
    e->driving = CALLER;
    pthread_mutex_unlock(&e->lock);
}

void claim_role(kf_engine *e) {
    pthread_mutex_lock(&e->lock);
    take_role(e);
}

void release_role(kf_engine *e) {
    pthread_mutex_lock(&e->lock);
    give_up_role(e);
    unlock_and_delegate(e, 0);
}

/* Called with the lock held. */
static void enqueue(kf_engine *e, call *c, uint64_t key, int background) {
    c->submitted = 1;
    if (e->closing) {
        atomic_store(&c->state, KF_STOPPED);
        return;
    }
    c->unnamed = !key;
    if (!key) {
        pthread_t thread = pthread_self();
        if (e->blocking && !pthread_equal(thread, e->blocked_thread)) {
            atomic_store(&c->state, KF_UNORDERED);
            return;
        }
        if (!background) e->blocking = c, e->blocked_thread = thread;
        atomic_store_explicit(&e->unnamed, key = e->unnamed + 1, memory_order_relaxed);
    }
    c->public.key = key;
    e->open_calls++;
    if (e->setup.recorder) {
        c->note.label = &c->public.program->label;
        c->note.name = c->public.name;
        c->note.bytes = c->public.program->input_bytes;
        kf_record_begin(e->setup.recorder, &c->note);
    }
    if (e->driving || e->inbox.head) {
        queue_push(&e->inbox, c);
        call_for_attention(e);
    } else {
        queue_push(&e->proposed, c);
        e->has_news = 1;
    }
}

void kf_submit(kf_engine *e, kf_call *public, uint64_t key, int background) {
    pthread_mutex_lock(&e->lock);
    enqueue(e, (call *)public, key, background);
    unlock_and_delegate(e, background ? 0 : UINT64_MAX);
}

/* Called with the lock held, and releases it. */
static int wait_for_call(kf_engine *e, call *c, uint64_t nanoseconds) {
    int may_drive = role_is_free(e) || (e->driving == WORKER && syscall(SYS_gettid) == e->process);
    if (may_drive && state_of(c) == KF_PENDING) {
        take_role(e);
        drive(e, c, nanoseconds);
        pthread_mutex_lock(&e->lock);
        give_up_role(e);
        uint64_t own_calls = state_of(c) == KF_PENDING;
        if (e->open_calls > own_calls) e->stand_by_until = now_ns() + STAND_BY_NS;
        unlock_and_delegate(e, own_calls);
        return state_of(c);
    }
    struct timespec until = timespec_of(now_ns() + nanoseconds);
    c->awaited = 1;
    while (state_of(c) == KF_PENDING && !pthread_cond_timedwait(&e->call_ended, &e->lock, &until)) {
    }
    pthread_mutex_unlock(&e->lock);
    return state_of(c);
}

int kf_wait(kf_engine *e, kf_call *public, double seconds) {
    call *c = (call *)public;
    if (state_of(c) != KF_PENDING) return state_of(c);
    pthread_mutex_lock(&e->lock);
    return wait_for_call(e, c, (uint64_t)(seconds * 1e9));
}

int submit_and_wait(kf_engine *e, kf_call *public, double seconds) {
    pthread_mutex_lock(&e->lock);
    enqueue(e, (call *)public, 0, 0);
    return wait_for_call(e, (call *)public, (uint64_t)(seconds * 1e9));
}

int kf_watch(kf_engine *e, kf_call *public) {
    call *c = (call *)public;
    pthread_mutex_lock(&e->lock);
    c->watched = 1;
    unlock_and_delegate(e, 0);
    return state_of(c);
}
