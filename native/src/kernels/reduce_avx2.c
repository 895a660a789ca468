/* The kernels for x86-64 processors with AVX2 and F16C. */
#ifdef __x86_64__
#include <immintrin.h>

#define SET kf_kernels_avx2
#define SET_NAME "avx2"
#define TARGET __attribute__((target("avx2,f16c")))
#define VECTOR_BYTES 32
#include "reduce_vectors.h"

INLINE int any_lane(vector mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE vector zero_extend(halves value) { return (vector)_mm256_cvtepu16_epi32((__m128i)value); }

INLINE halves keep_low_halves(vector value) {
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)value),
                                    _mm256_extracti128_si256((__m256i)value, 1));
}

INLINE vector from_float16(halves value) { return (vector)_mm256_cvtph_ps((__m128i)value); }

INLINE halves to_float16(vector value) {
    return (halves)_mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT);
}

#include "reduce_kernels.h"
#endif
