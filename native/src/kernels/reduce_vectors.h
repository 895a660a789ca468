/* Vector types of the width that the including file has set as VECTOR_BYTES.
 * TARGET is the attribute that lets a function use that file's instructions. */
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET

#define DEFINE_VECTOR(name, element) typedef element name __attribute__((vector_size(VECTOR_BYTES)))
DEFINE_VECTOR(int8s, int8_t);
DEFINE_VECTOR(int16s, int16_t);
DEFINE_VECTOR(int32s, int32_t);
DEFINE_VECTOR(int64s, int64_t);
DEFINE_VECTOR(uint8s, uint8_t);
DEFINE_VECTOR(uint16s, uint16_t);
DEFINE_VECTOR(uint32s, uint32_t);
DEFINE_VECTOR(uint64s, uint64_t);
DEFINE_VECTOR(float32s, float);
DEFINE_VECTOR(float64s, double);

/* Bits of any type. A cast between vector types keeps the bits. */
typedef uint32s vector;

/* As many 16-bit values as a vector has floats. */
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

/* `mask` is the result of a comparison. */
#define SELECT(mask, yes, no) (((vector)(mask) & (vector)(yes)) | (~(vector)(mask) & (vector)(no)))
