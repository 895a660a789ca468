/* Copies that go round the cache, for data that this core will not read again soon. */
#include <string.h>

#include "state.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

/* Below this, the fence that follows a streaming copy costs more than it can save. */
#define LEAST_STREAMED_BYTES 8192
/* The slower way is tried again this often, because ranks move between cores. */
#define TRIAL_PERIOD 32

void copy_streaming(char *target, const char *source, uint64_t bytes) {
    uint64_t done = 0;
#ifdef __x86_64__
    if (bytes >= LEAST_STREAMED_BYTES) {
        memcpy(target, source, done = -(uintptr_t)target & 63);
        uint64_t lines = (bytes - done) / 64;
        /* A load stalls behind a recent store whose address has the same last 12 bits. */
        int backwards = (((uintptr_t)target - (uintptr_t)source - 1) & 4095) < 1024;
        for (uint64_t line = 0; line < lines; line++) {
            uint64_t at = done + 64 * (backwards ? lines - 1 - line : line);
            __m128i parts[4];
            for (int i = 0; i < 4; i++)
                parts[i] = _mm_loadu_si128((const __m128i *)(source + at) + i);
            for (int i = 0; i < 4; i++) _mm_stream_si128((__m128i *)(target + at) + i, parts[i]);
        }
        done += 64 * lines;
        _mm_sfence();
    }
#endif
    memcpy(target + done, source + done, bytes - done);
}

/* Overwriting lines that other cores have read is quick if we share a cache with them, and
 * otherwise slower than streaming. A virtual machine hides which it is, so this times both. */
void copy_for_others(copy_timing *timing, char *target, const char *source, uint64_t bytes) {
    if (bytes < LEAST_STREAMED_BYTES) {
        memcpy(target, source, bytes);
        return;
    }
    int streams = timing->cost[1] * (100 + timing->margin_percent) < timing->cost[0] * 100;
    int is_trial = ++timing->copies % TRIAL_PERIOD == 0;
    streams ^= is_trial;
    uint64_t start = now_ns();
    if (streams) copy_streaming(target, source, bytes);
    else memcpy(target, source, bytes);
    uint64_t cost = (now_ns() - start) * 1024 / bytes + 1, before = timing->cost[streams];
    /* One slow copy may only have been interrupted. */
    timing->cost[streams] = before ? (before + smaller(cost, 2 * before)) / 2 : cost;
}
