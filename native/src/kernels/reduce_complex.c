/* Complex minimum, maximum and product. A complex sum is a sum of floats, and is not here. */
#include <math.h>
#include <string.h>

#include "kernel_set.h"

/* As in NumPy, numbers are ordered by real part, then imaginary part, and the first with a NaN
 * in either part wins. The product is the schoolbook one: C's own treats infinities specially. */
#define DEFINE_REDUCTION(name, part)                                                         \
    typedef struct {                                                                         \
        part real, imaginary;                                                                \
    } name;                                                                                  \
                                                                                             \
    static name combine_##name(name a, name b, int op) {                                     \
        if (op == KF_PROD)                                                                   \
            return (name){a.real * b.real - a.imaginary * b.imaginary,                       \
                          a.real * b.imaginary + a.imaginary * b.real};                      \
        if (isnan(a.real) || isnan(a.imaginary)) return a;                                   \
        if (isnan(b.real) || isnan(b.imaginary)) return b;                                   \
        part left = a.real == b.real ? a.imaginary : a.real;                                 \
        part right = a.real == b.real ? b.imaginary : b.real;                                \
        return (op == KF_MIN ? left <= right : left >= right) ? a : b;                       \
    }                                                                                        \
                                                                                             \
    static void reduce_##name(char *target, const kf_operand *operands, int operand_count,   \
                              uint64_t count, int op, uint32_t divisor) {                    \
        for (uint64_t offset = 0; offset < count * sizeof(name); offset += sizeof(name)) {   \
            name result, next;                                                               \
            memcpy(&result, (const char *)operands[0].data + offset, sizeof result);         \
            for (int operand = 1; operand < operand_count; operand++) {                      \
                memcpy(&next, (const char *)operands[operand].data + offset, sizeof next);   \
                result = combine_##name(result, next, op);                                   \
            }                                                                                \
            if (divisor != 1)                                                                \
                result = (name){result.real / divisor, result.imaginary / divisor};          \
            if (isnan(result.real)) result.real = NAN;                                       \
            if (isnan(result.imaginary)) result.imaginary = NAN;                             \
            memcpy(target + offset, &result, sizeof result);                                 \
        }                                                                                    \
    }

DEFINE_REDUCTION(complex64, float)
DEFINE_REDUCTION(complex128, double)

void kf_reduce_complex(void *target, int type, const kf_operand *operands, int operand_count,
                       uint64_t count, int op, uint32_t divisor) {
    if (type == KF_COMPLEX64)
        reduce_complex64(target, operands, operand_count, count, op, divisor);
    else
        reduce_complex128(target, operands, operand_count, count, op, divisor);
}
