/* The kernels for x86-64 processors with AVX-512 F, BW and DQ. */
#ifdef __x86_64__
#include <immintrin.h>

#define SET kf_kernels_avx512
#define SET_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq")))
#define VECTOR_BYTES 64
#include "reduce_vectors.h"

INLINE int any_lane(vector mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE vector zero_extend(halves value) { return (vector)_mm512_cvtepu16_epi32((__m256i)value); }

INLINE halves keep_low_halves(vector value) {
    return (halves)_mm512_cvtepi32_epi16((__m512i)value);
}

INLINE vector from_float16(halves value) { return (vector)_mm512_cvtph_ps((__m256i)value); }

INLINE halves to_float16(vector value) {
    return (halves)_mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT);
}

#include "reduce_kernels.h"
#endif
