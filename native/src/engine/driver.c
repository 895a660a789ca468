/* Submits and waits for calls, and passes the driver's role from thread to thread.
 *
 * A caller that waits takes the role if it is free, so a blocking call involves no other thread.
 * Whoever gives the role up with calls left hands them to the worker, which starts on first need.
 * The main thread also takes the role from the worker: its core would otherwise stand idle.
 */
#include <sys/syscall.h>

#include "engine/state.h"

/* A caller that has waited for one of many calls is probably about to wait for the next. The worker
 * pauses for this long, or the role would change hands twice for each. */
#define WORKER_PAUSE_NS 300000

/* Called with the lock held. Returns 0 if memory is short. */
static int note_ended(thread_state *t, uint64_t token) {
    if (t->ended_count == t->ended_room) {
        uint64_t room = 2 * t->ended_room + 64, *larger = realloc(t->ended, room * sizeof *larger);
        if (!larger) return 0;
        t->ended = larger, t->ended_room = room;
    }
    t->ended[t->ended_count++] = token;
    return 1;
}

/* The call's owner may free it as soon as its state is stored. */
void end_call(kf_engine *e, call *c, int state) {
    thread_state *t = &e->threads;
    if (c->mirror) kf_mirror_close(c->mirror);
    pthread_mutex_lock(&t->lock);
    int is_watched = !!c->watch_token, is_awaited = c->is_awaited, is_orphaned = c->is_orphaned;
    int is_lost = is_watched && !note_ended(t, c->watch_token);
    t->open_calls--;
    if (t->blocking_call == c) t->blocking_call = NULL;
    if (e->setup.recorder) kf_record_end(e->setup.recorder, &c->record, state);
    atomic_store_explicit(&c->state, state, memory_order_release);
    pthread_mutex_unlock(&t->lock);
    if (is_orphaned) kf_call_free(&c->public);
    if (is_awaited) pthread_cond_broadcast(&t->call_ended);
    if (is_lost) report_fault(&e->control, KF_SYSTEM_FAULT, -1, ENOMEM);
    if (is_watched) signal_eventfd(e->setup.notifier);
}

/* Drives until `until` ends or, for the worker, until no call is left. */
static inline void drive(kf_engine *e, const call *until, uint64_t nanoseconds) {
    uint64_t deadline = 0;
    for (unsigned turn = 1; !until || state_of(until) == KF_PENDING; turn++) {
        outcome result = schedule_advance(e);
        if (result == FINISHED) return;
        if (result == MOVED) {
            e->driver.blocked_since = 0;
            uint64_t progress = atomic_load_explicit(&e->progress, memory_order_relaxed);
            atomic_store_explicit(&e->progress, progress + 1, memory_order_relaxed);
        }
        /* Checked after advancing, which clears the wake-up that a waiter for the role has sent. */
        if (atomic_load(&e->threads.role_waiters)) return;
        /* Reading the clock takes as long as a turn, and most small calls never need to. */
        if (turn % 32 && (result == MOVED || (!deadline && !e->setup.oversubscribed))) continue;
        uint64_t now = now_ns();
        if (!deadline) deadline = now + nanoseconds;
        if (now >= deadline) return;
        if (result == BLOCKED && !wait_until_unblocked(e, now, deadline, !until)) return;
    }
}

static int role_is_free(thread_state *t) { return !t->driving && !atomic_load(&t->role_waiters); }

static void vacate_role(thread_state *t) {
    t->driving = NOBODY;
    if (atomic_load(&t->role_waiters)) pthread_cond_broadcast(&t->role_free);
}

static void *run_worker(void *argument) {
    kf_engine *e = argument;
    thread_state *t = &e->threads;
    pthread_setname_np(pthread_self(), "kungfu-engine");
    ask_for_short_time_slices();
    pthread_mutex_lock(&t->lock);
    while (!t->is_closing) {
        if (t->open_calls && now_ns() < t->worker_paused_until) {
            struct timespec until = timespec_of(t->worker_paused_until);
            t->worker_is_paused = 1;
            pthread_cond_timedwait(&t->work_waiting, &t->lock, &until);
            t->worker_is_paused = 0;
            continue;
        }
        if (!t->open_calls || !role_is_free(t)) {
            pthread_cond_wait(&t->work_waiting, &t->lock);
            continue;
        }
        t->driving = WORKER;
        pthread_mutex_unlock(&t->lock);
        drive(e, NULL, UINT64_MAX / 2);
        pthread_mutex_lock(&t->lock);
        vacate_role(t);
    }
    pthread_mutex_unlock(&t->lock);
    return NULL;
}

/* Releases the lock, and wakes the worker if more than the caller's `own_calls` are open. */
static void unlock_and_delegate(kf_engine *e, uint64_t own_calls) {
    thread_state *t = &e->threads;
    int needed = t->open_calls > own_calls && role_is_free(t) && !t->is_closing;
    int must_wake = needed && !t->worker_is_paused;
    int error = needed && !t->has_worker ? start_thread(&t->worker, run_worker, e) : 0;
    t->has_worker |= needed && !error;
    pthread_mutex_unlock(&t->lock);
    if (error) report_fault(&e->control, KF_SYSTEM_FAULT, -1, error);
    else if (must_wake) pthread_cond_signal(&t->work_waiting);
}

/* Called with the lock held. */
static void claim_role_and_unlock(kf_engine *e) {
    thread_state *t = &e->threads;
    if (!role_is_free(t)) {
        atomic_fetch_add(&t->role_waiters, 1);
        control_wake(&e->control);
        while (t->driving) pthread_cond_wait(&t->role_free, &t->lock);
        atomic_fetch_sub(&t->role_waiters, 1);
    }
    t->driving = CALLER;
    pthread_mutex_unlock(&t->lock);
}

void claim_role(kf_engine *e) {
    pthread_mutex_lock(&e->threads.lock);
    claim_role_and_unlock(e);
}

void release_role(kf_engine *e) {
    pthread_mutex_lock(&e->threads.lock);
    vacate_role(&e->threads);
    unlock_and_delegate(e, 0);
}

/* Called with the lock held. */
static void enqueue(kf_engine *e, call *c, uint64_t key, int background) {
    thread_state *t = &e->threads;
    atomic_store_explicit(&c->is_submitted, 1, memory_order_relaxed);
    if (t->is_closing) {
        atomic_store(&c->state, KF_STOPPED);
        return;
    }
    c->is_unnamed = !key;
    if (!key) {
        pthread_t thread = pthread_self();
        if (t->blocking_call && !pthread_equal(thread, t->blocked_thread)) {
            atomic_store(&c->state, KF_UNORDERED);
            return;
        }
        if (!background) t->blocking_call = c, t->blocked_thread = thread;
        atomic_store_explicit(&e->unnamed, key = e->unnamed + 1, memory_order_relaxed);
    }
    c->public.key = key;
    t->open_calls++;
    if (e->setup.recorder) {
        c->record.label = &c->public.program->label;
        c->record.name = c->public.name;
        c->record.bytes = c->public.program->input_bytes;
        kf_record_begin(e->setup.recorder, &c->record);
    }
    if (t->driving || t->inbox.head) {
        queue_push(&t->inbox, c);
        control_wake(&e->control);
    } else {
        add_proposed(&e->driver, c);
    }
}

void kf_submit(kf_engine *e, kf_call *public, uint64_t key, int background) {
    pthread_mutex_lock(&e->threads.lock);
    enqueue(e, (call *)public, key, background);
    unlock_and_delegate(e, background ? 0 : UINT64_MAX);
}

/* Called with the lock held, and releases it. */
static int wait_for_call(kf_engine *e, call *c, uint64_t nanoseconds) {
    thread_state *t = &e->threads;
    int may_drive = role_is_free(t) || (t->driving == WORKER && syscall(SYS_gettid) == e->process);
    if (may_drive && state_of(c) == KF_PENDING) {
        claim_role_and_unlock(e);
        drive(e, c, nanoseconds);
        pthread_mutex_lock(&t->lock);
        vacate_role(t);
        uint64_t own_calls = state_of(c) == KF_PENDING;
        if (t->open_calls > own_calls) t->worker_paused_until = now_ns() + WORKER_PAUSE_NS;
        unlock_and_delegate(e, own_calls);
        return state_of(c);
    }
    struct timespec until = timespec_of(now_ns() + nanoseconds);
    c->is_awaited = 1;
    while (state_of(c) == KF_PENDING && !pthread_cond_timedwait(&t->call_ended, &t->lock, &until)) {
    }
    pthread_mutex_unlock(&t->lock);
    return state_of(c);
}

int kf_wait(kf_engine *e, kf_call *public, double seconds) {
    call *c = (call *)public;
    if (state_of(c) != KF_PENDING) return state_of(c);
    pthread_mutex_lock(&e->threads.lock);
    return wait_for_call(e, c, (uint64_t)(seconds * 1e9));
}

int submit_and_wait(kf_engine *e, kf_call *public, double seconds) {
    pthread_mutex_lock(&e->threads.lock);
    enqueue(e, (call *)public, 0, 0);
    return wait_for_call(e, (call *)public, (uint64_t)(seconds * 1e9));
}

int kf_watch(kf_engine *e, kf_call *public, uint64_t token) {
    call *c = (call *)public;
    pthread_mutex_lock(&e->threads.lock);
    c->watch_token = token;
    unlock_and_delegate(e, 0);
    return state_of(c);
}

uint64_t kf_take_ended(kf_engine *e) {
    thread_state *t = &e->threads;
    pthread_mutex_lock(&t->lock);
    uint64_t token = t->ended_count ? t->ended[--t->ended_count] : 0;
    pthread_mutex_unlock(&t->lock);
    return token;
}
