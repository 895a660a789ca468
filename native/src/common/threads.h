/* Starting our own threads, and waiting for others. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

/* Waking from sleep costs tens of microseconds, which is little beside a wait this long. A caller
 * yields meanwhile only if it shares its core with a rank: any other busy process that it yields
 * to keeps the core for a whole time slice. */
#define SPIN_NS atomic_load_explicit(&spin_ns, memory_order_relaxed)
extern _Atomic uint64_t spin_ns;

/* Grows in a forked child, where locks may be held by threads that are gone. */
extern unsigned fork_count;

/* Returns 0 or an errno. */
int start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
void ask_for_short_time_slices(void);
/* Its deadlines are on CLOCK_MONOTONIC. */
void init_monotonic_condition(pthread_cond_t *condition);

static inline void pause_processor(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
