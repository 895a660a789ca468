/* Complex minimum, maximum and product. A complex sum is a sum of floats, and is not here. */
#include <math.h>
#include <string.h>

#include "kernel_set.h"

/* As in NumPy, numbers are ordered by real part, then imaginary part, and the first with a NaN
 * in either part wins. The product is the schoolbook one: C's own treats infinities specially. */
#define DEFINE_REDUCTION(name, part)                                                            \
    typedef struct {                                                                            \
        part real, imaginary;                                                                   \
    } name;                                                                                     \
                                                                                                \
    static name combine_##name(name a, name b, int op) {                                        \
        if (op == KF_PROD)                                                                      \
            return (name){a.real * b.real - a.imaginary * b.imaginary,                          \
                          a.real * b.imaginary + a.imaginary * b.real};                         \
        if (isnan(a.real) || isnan(a.imaginary)) return a;                                      \
        if (isnan(b.real) || isnan(b.imaginary)) return b;                                      \
        part left = a.real == b.real ? a.imaginary : a.real;                                    \
        part right = a.real == b.real ? b.imaginary : b.real;                                   \
        return (op == KF_MIN ? left <= right : left >= right) ? a : b;                          \
    }                                                                                           \
                                                                                                \
    void kf_reduce_##name(const reduction *given) {                                             \
        reduction call = *given;                                                                \
        for (uint64_t offset = 0; offset < call.count * sizeof(name); offset += sizeof(name)) { \
            name result, next;                                                                  \
            memcpy(&result, (const char *)call.operands[0].data + offset, sizeof result);       \
            for (int operand = 1; operand < call.operand_count; operand++) {                    \
                memcpy(&next, (const char *)call.operands[operand].data + offset, sizeof next); \
                result = combine_##name(result, next, call.op);                                 \
            }                                                                                   \
            if (call.divisor != 1)                                                              \
                result = (name){result.real / call.divisor, result.imaginary / call.divisor};   \
            if (isnan(result.real)) result.real = NAN;                                          \
            if (isnan(result.imaginary)) result.imaginary = NAN;                                \
            memcpy((char *)call.target + offset, &result, sizeof result);                       \
        }                                                                                       \
    }

DEFINE_REDUCTION(complex64, float)
DEFINE_REDUCTION(complex128, double)
