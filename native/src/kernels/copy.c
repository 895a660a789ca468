/* On Zen 4, none of these gained anything beyond the noise: further software prefetching, 512-bit
 * copies, huge pages for the arena, and streaming stores for results in `kf.empty` arrays. */
#include "kernels/copy.h"

#include <string.h>

#include "common/common.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* Below this, the fence that follows a streaming copy costs more than it can save. */
#define MIN_STREAMED_BYTES 8192
/* The slower way is tried again this often, because ranks move between cores. */
#define TRIAL_PERIOD 32

#ifdef __x86_64__
/* From this size on, glibc may copy with `rep movsb`. */
#define MIN_REP_MOVSB_BYTES 2048

/* A load stalls behind a recent store whose address has the same last 12 bits. */
static int must_go_backwards(const char *target, const char *source) {
    return (((uintptr_t)target - (uintptr_t)source - 1) & 4095) < 1024;
}

static __attribute__((target("avx2"))) void copy_vectors(char *target, const char *source,
                                                         uint64_t bytes) {
    uint64_t head = -(uintptr_t)target & 63, blocks = (bytes - head) / 128;
    uint64_t tail = head + 128 * blocks;
    int backwards = must_go_backwards(target, source);
    memcpy(target, source, head);
    for (uint64_t block = 0; block < blocks; block++) {
        uint64_t at = head + 128 * (backwards ? blocks - 1 - block : block);
        __m256i parts[4];
        for (int i = 0; i < 4; i++)
            parts[i] = _mm256_loadu_si256((const __m256i *)(source + at) + i);
        for (int i = 0; i < 4; i++) _mm256_store_si256((__m256i *)(target + at) + i, parts[i]);
    }
    memcpy(target + tail, source + tail, bytes - tail);
}
#endif

static inline int prefers_vector_loop(void) {
#ifdef __x86_64__
    /* On AMD, `rep movsb` is several times slower for some offsets of the two within a page. */
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2");
#else
    return 0;
#endif
}

const char *kf_copy_method(void) { return prefers_vector_loop() ? "an AVX2 loop" : "memcpy"; }

void copy_payload(char *target, const char *source, uint64_t bytes) {
#ifdef __x86_64__
    if (bytes >= MIN_REP_MOVSB_BYTES && prefers_vector_loop()) {
        copy_vectors(target, source, bytes);
        return;
    }
#endif
    memcpy(target, source, bytes);
}

void copy_streaming(char *target, const char *source, uint64_t bytes) {
    uint64_t done = 0;
#ifdef __x86_64__
    if (bytes >= MIN_STREAMED_BYTES) {
        memcpy(target, source, done = -(uintptr_t)target & 63);
        uint64_t lines = (bytes - done) / 64;
        int backwards = must_go_backwards(target, source);
        for (uint64_t line = 0; line < lines; line++) {
            uint64_t at = done + 64 * (backwards ? lines - 1 - line : line);
            __builtin_prefetch((void *)((uintptr_t)source + at + (backwards ? -1024 : 1024)));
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

void copy_timed(copy_timing *timing, int streams, char *target, const char *source,
                uint64_t bytes) {
    if (bytes < MIN_STREAMED_BYTES) return copy_payload(target, source, bytes);
    uint64_t start = now_ns();
    if (streams) copy_streaming(target, source, bytes);
    else copy_payload(target, source, bytes);
    uint64_t cost = (now_ns() - start) * 1024 / bytes + 1, before = timing->cost[streams];
    /* One slow copy may only have been interrupted. */
    timing->cost[streams] = before ? (before + smaller(cost, 2 * before)) / 2 : cost;
}

/* Overwriting lines that other cores have read is quick if we share a cache with them, and
 * otherwise slower than streaming. A virtual machine hides which it is, so this times both. */
void copy_for_others(copy_timing *timing, char *target, const char *source, uint64_t bytes) {
    int is_trial = bytes >= MIN_STREAMED_BYTES && ++timing->copies % TRIAL_PERIOD == 0;
    copy_timed(timing, streaming_wins(timing) ^ is_trial, target, source, bytes);
}
