/* Runs trials until the time is up. Usage: races [SECONDS [FIRST_SEED]] */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/common.h"
#include "races.h"

/* Enough for each layout, with each kind of link and each ending. */
enum { MIN_TRIALS = 36 };

static _Atomic uint64_t current_seed;

/* By default a write to a descriptor orders all before it, which would hide races. */
const char *__tsan_default_options(void) { return "halt_on_error=1:io_sync=0"; }

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: `%s` is false, with seed %" PRIu64 "\n", file, line, condition,
            atomic_load(&current_seed));
    _exit(1);
}

static void report_hang(int number) {
    (void)number;
    fail(__FILE__, __LINE__, "the trial ended in time");
}

uint32_t random_below(uint64_t *state, uint32_t limit) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 31) * 0xD6E8FEB86659FD93u;
    return (uint32_t)(bits >> 32) % limit;
}

int main(int count, char **arguments) {
    uint64_t end = now_ns() + (uint64_t)((count > 1 ? atof(arguments[1]) : 20) * 1e9);
    uint64_t first = count > 2 ? strtoull(arguments[2], NULL, 10) : 0, seed = first;
    static call_counts counts;
    signal(SIGALRM, report_hang);
    for (; seed < first + MIN_TRIALS || now_ns() < end; seed++) {
        atomic_store(&current_seed, seed);
        alarm(2 * HANG_SECONDS);
        stress_engines(seed, &counts);
        if (seed % 5 == 0) stress_links(seed);
        if (seed % 4 == 1) stress_mailboxes(seed, seed / 4);
    }
    uint64_t done = 0;
    for (way w = 0; w < WAYS; w++) {
        CHECK(counts.done[w] > 0);
        done += counts.done[w];
    }
    CHECK(counts.stopped > 0 && counts.abandoned > 0);
    printf("No races in %" PRIu64 " trials: %" PRIu64 " calls checked, %" PRIu64
           " stopped, %" PRIu64 " abandoned.\n",
           seed - first, done, atomic_load(&counts.stopped), atomic_load(&counts.abandoned));
    return 0;
}
