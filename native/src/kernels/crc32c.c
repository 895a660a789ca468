/* CRC32C (Castagnoli), as in iSCSI.
 *
 * The processor's instruction takes three cycles, but one can start in each. So a block is three
 * strips that are summed side by side, and then joined. Where the processor has a 512-bit
 * carry-less multiply, long data is first folded with that. The 256-bit VPCLMULQDQ is not used: it
 * gained a fifth on Zen 3, but lost on a shared core. */
#include "kernels/crc32c.h"

#include <string.h>

#include "common/common.h"
#include "kernels/copy.h"
#include "records.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define WITH_INSTRUCTION __attribute__((target("sse4.2")))
#define HAS_INSTRUCTION() (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"))
#define ADD_WORD _mm_crc32_u64
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define WITH_INSTRUCTION __attribute__((target("+crc")))
#define HAS_INSTRUCTION() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define ADD_WORD __crc32cd
#else
#define WITH_INSTRUCTION
#define HAS_INSTRUCTION() 0
#define ADD_WORD(sum, word) ((sum) ^ (word)) /* never called */
#endif

#define POLYNOMIAL 0x82F63B78u
#define STRIP 1024
#define FOLD 256

static int has_instruction, has_wide_multiply;
static uint32_t after_byte[256];
/* What each byte of a sum turns into over a strip of zeros. */
static uint32_t after_strip[4][256];

static uint32_t add_bytes(uint32_t sum, const char *data, uint64_t size) {
    while (size--) sum = after_byte[(sum ^ (uint8_t)*data++) & 255] ^ sum >> 8;
    return sum;
}

__attribute__((constructor)) static void fill_tables(void) {
    static const char zeros[STRIP];
    has_instruction = !!HAS_INSTRUCTION();
    for (uint32_t byte = 0; byte < 256; byte++) {
        after_byte[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            after_byte[byte] = after_byte[byte] >> 1 ^ (after_byte[byte] & 1 ? POLYNOMIAL : 0);
    }
    /* A CRC is linear, so only single bits need to be worked out. */
    for (int place = 0; place < 4; place++)
        for (uint32_t byte = 1, *row = after_strip[place]; byte < 256; byte++) {
            uint32_t lowest = byte & -byte;
            row[byte] = byte == lowest ? add_bytes(byte << 8 * place, zeros, STRIP)
                                       : row[lowest] ^ row[byte ^ lowest];
        }
}

#ifdef __x86_64__
/* What the two halves of a 128-bit lane are multiplied by, to move it on by a fold. */
static uint64_t multipliers[2];

__attribute__((constructor)) static void find_multipliers(void) {
    __builtin_cpu_init();
    has_wide_multiply = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq");
    uint32_t power = 1u << 31; /* of x, modulo the polynomial, with its bits reversed */
    for (int exponent = 1; exponent <= 8 * FOLD + 31; exponent++) {
        power = power >> 1 ^ (power & 1 ? POLYNOMIAL : 0);
        multipliers[exponent <= 8 * FOLD - 33] = power;
    }
}

/* Folds `size` bytes, a multiple of FOLD, into one fold with the same sum. Copies too. */
static __attribute__((target("avx512f,vpclmulqdq"))) void
fold_and_copy(uint64_t sum, char *target, const char *source, uint64_t size, char *folded) {
    __m512i by = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)multipliers));
    __m512i carried[FOLD / 64] = {{(long long)sum}};
    for (uint64_t done = 0; done < size; done += FOLD)
        for (int i = 0; i < FOLD / 64; i++) {
            __m512i line = _mm512_loadu_si512(source + done + 64 * i);
            if (target) _mm512_storeu_si512(target + done + 64 * i, line);
            line ^= carried[i];
            if (done + FOLD == size) _mm512_storeu_si512(folded + 64 * i, line);
            carried[i] =
                _mm512_clmulepi64_epi128(line, by, 0x00) ^ _mm512_clmulepi64_epi128(line, by, 0x11);
        }
}
#endif

static inline uint32_t skip_strip(uint64_t sum) {
    return after_strip[0][sum & 255] ^ after_strip[1][sum >> 8 & 255] ^
           after_strip[2][sum >> 16 & 255] ^ after_strip[3][sum >> 24 & 255];
}

static inline uint64_t word_at(const char *data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

static inline void copy_line(char *target, const char *source, int streams) {
#ifdef __x86_64__
    for (int i = 0; streams && i < 4; i++)
        _mm_stream_si128((__m128i *)target + i, _mm_loadu_si128((const __m128i *)source + i));
    if (streams) return;
#endif
    (void)streams;
    memcpy(target, source, 64);
}

/* Copies too, unless `target` is NULL. Waiting for memory then overlaps the summing. */
static inline __attribute__((always_inline)) WITH_INSTRUCTION uint32_t
sum_and_copy(uint32_t before, char *target, const char *source, uint64_t size, int streams) {
    uint64_t sum = (uint32_t)~before, done = 0;
#ifdef __x86_64__
    if (has_wide_multiply && !streams && size >= 2 * FOLD) {
        char folded[FOLD];
        fold_and_copy(sum, target, source, done = size - size % FOLD, folded);
        sum = 0;
        for (int at = 0; at < FOLD; at += 8) sum = ADD_WORD(sum, word_at(folded + at));
    }
#endif
    for (; done + 3 * STRIP <= size; done += 3 * STRIP) {
        const char *block = source + done;
        uint64_t second = 0, third = 0;
        for (int line = 0; line < STRIP; line += 64) {
            for (int at = line; at < line + 64; at += 8) {
                sum = ADD_WORD(sum, word_at(block + at));
                second = ADD_WORD(second, word_at(block + STRIP + at));
                third = ADD_WORD(third, word_at(block + 2 * STRIP + at));
            }
            for (int at = 3 * line; at < 3 * line + 192; at += 64) {
                __builtin_prefetch((const void *)((uintptr_t)block + 3 * STRIP + at));
                if (target) copy_line(target + done + at, block + at, streams);
            }
        }
        sum = skip_strip(skip_strip(sum) ^ second) ^ third;
    }
    if (target) memcpy(target + done, source + done, size - done);
    for (; done + 8 <= size; done += 8) sum = ADD_WORD(sum, word_at(source + done));
    return ~add_bytes((uint32_t)sum, source + done, size - done);
}

const char *kf_checksum_method(void) {
    return has_wide_multiply ? "VPCLMULQDQ" : has_instruction ? "the CRC32 instruction" : "a table";
}

WITH_INSTRUCTION uint32_t kf_crc32c(const void *data, uint64_t size, int portable) {
    if (has_instruction && !portable) return sum_and_copy(0, NULL, data, size, 0);
    return ~add_bytes(UINT32_MAX, data, size);
}

WITH_INSTRUCTION uint32_t copy_with_crc32c(char *target, const char *source, uint64_t size) {
    if (has_instruction) return sum_and_copy(0, target, source, size, 0);
    copy_payload(target, source, size);
    return kf_crc32c(target, size, 1);
}

WITH_INSTRUCTION uint32_t kf_crc32c_onward(uint32_t before, void *target, const void *source,
                                           uint64_t size) {
    if (!has_instruction) {
        if (target) memcpy(target, source, size);
        return ~add_bytes(~before, source, size);
    }
    if (!target) return sum_and_copy(before, NULL, source, size, 0);
    uint64_t head = smaller(-(uintptr_t)target & 63, size);
    uint32_t sum = sum_and_copy(before, target, source, head, 0);
    sum = sum_and_copy(sum, (char *)target + head, (const char *)source + head, size - head, 1);
#ifdef __x86_64__
    _mm_sfence();
#endif
    return sum;
}
