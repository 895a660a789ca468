#include "common/threads.h"

#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>

#include "common/common.h"
#include "engine.h"

/* The least that the kernel allows. */
#define SHORT_SLICE_NS 100000

unsigned fork_count;
_Atomic uint64_t spin_ns = 500000;

/* No longer than a sleep and its wake-up would cost. */
void kf_spin_briefly(void) { spin_ns = 10000; }

double kf_spin_seconds(void) { return (double)SPIN_NS / 1e9; }

static void count_fork(void) { fork_count++; }

__attribute__((constructor)) static void count_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

int start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    /* Signals must reach Python's threads, and a new thread inherits our mask. */
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

/* From Linux 6.12, a thread with shorter slices runs as soon as it wakes, rather than after a busy
 * Python thread's slice. Its share of the core stays the same. Older kernels ignore this. */
void ask_for_short_time_slices(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes;
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) ||
        attributes.policy != SCHED_OTHER)
        return;
    attributes.runtime = SHORT_SLICE_NS;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void init_monotonic_condition(pthread_cond_t *condition) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &monotonic);
    pthread_condattr_destroy(&monotonic);
}
