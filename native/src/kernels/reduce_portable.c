/* The kernels for any processor: the compiler maps its vectors to whatever the baseline has. */
#define SET kf_kernels_portable
#define SET_NAME "portable"
#define TARGET
#define VECTOR_BYTES 16
#include "reduce_vectors.h"

/* Bit patterns of float32 magnitudes. */
enum {
    ONE_HALF = 0x3F000000,         /* its last place is 2^-24, the smallest float16 */
    SMALLEST_NORMAL = 0x38800000,  /* of float16: 2^-14 */
    TOO_LARGE = 0x47800000,        /* for float16: 2^16 */
    INFINITE = 0x7F800000,
    BIAS_DIFFERENCE = (127 - 15) << 23,
};

INLINE int any_lane(vector mask) { return (((uint64s)mask)[0] | ((uint64s)mask)[1]) != 0; }
INLINE vector zero_extend(halves value) { return __builtin_convertvector(value, vector); }
INLINE halves keep_low_halves(vector value) { return __builtin_convertvector(value, halves); }

static inline vector from_float16(halves value) {
    vector bits = zero_extend(value);
    int32s magnitude = (int32s)(bits & 0x7FFF);
    int32s normal = (magnitude << 13) + BIAS_DIFFERENCE;
    float32s subnormal = (float32s)(magnitude + ONE_HALF) - 0.5f;
    vector result = SELECT(magnitude < 0x0400, subnormal, normal);
    result |= (vector)(magnitude >= 0x7C00) & INFINITE;
    return result | (bits & 0x8000) << 16;
}

static inline halves to_float16(vector bits) {
    vector magnitude = bits & 0x7FFFFFFF;
    /* Both round to nearest, ties to even. A carry moves into the exponent, as it should. */
    vector normal = (magnitude - BIAS_DIFFERENCE + 0x0FFF + ((magnitude >> 13) & 1)) >> 13;
    vector subnormal = (vector)((float32s)magnitude + 0.5f) - ONE_HALF;
    vector special = 0x7C00 | ((vector)((int32s)magnitude > INFINITE) & 0x0200);
    vector result = SELECT((int32s)magnitude < SMALLEST_NORMAL, subnormal, normal);
    result = SELECT((int32s)magnitude >= TOO_LARGE, special, result);
    return keep_low_halves(result | ((bits >> 16) & 0x8000));
}

#include "reduce_kernels.h"
