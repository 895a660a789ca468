/* The kernels for aarch64, where every processor has NEON. */
#ifdef __aarch64__
#include <arm_neon.h>

#define SET kf_kernels_neon
#define SET_NAME "neon"
#define TARGET
#define VECTOR_BYTES 16
#include "reduce_vectors.h"

INLINE int any_lane(vector mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE vector zero_extend(halves value) { return (vector)vmovl_u16((uint16x4_t)value); }
INLINE halves keep_low_halves(vector value) { return (halves)vmovn_u32((uint32x4_t)value); }
INLINE vector from_float16(halves value) { return (vector)vcvt_f32_f16((float16x4_t)value); }
INLINE halves to_float16(vector value) { return (halves)vcvt_f16_f32((float32x4_t)value); }

#include "reduce_kernels.h"
#endif
