/* The reduction kernels, compiled once for each instruction set.
 *
 * The including file defines SET, SET_NAME, any_lane and four conversions: zero_extend,
 * keep_low_halves, from_float16 and to_float16. Three rules make the bits the same in every set:
 *   - a lane never meets another lane, and operands are combined in their order;
 *   - the end of an array goes through the same instructions, padded with zeros;
 *   - every NaN is stored as NumPy's `nan`, since processors differ in which NaN they produce. */
#include <math.h>
#include <stdlib.h>

#include "kernel_set.h"

/* Vectors reduced side by side. They hide an addition's latency and the loop over operands. */
enum { UNROLL = 4, STRIDE = UNROLL * VECTOR_BYTES };

typedef vector combiner(vector left, vector right);

/* What a kernel's lanes hold. MIXED is float32, loaded from or stored as a half type. */
enum lanes { INTEGERS, FLOATS, DOUBLES, MIXED };

INLINE vector to_bfloat16(vector bits) {
    /* To nearest, ties to even. NumPy's `nan` survives this; not every NaN would. */
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

/* Up to a vector of bytes, padded with zeros. A lone number avoids a slow trip through memory. */
INLINE vector read_bytes(const char *data, uint64_t size) {
    if (size == 4) {
        uint32_t word;
        memcpy(&word, data, 4);
        return (uint32s){word};
    }
    if (size == 8) {
        uint64_t word;
        memcpy(&word, data, 8);
        return (vector)(uint64s){word};
    }
    vector value = {0};
    memcpy(&value, data, size);
    return value;
}

/* Offsets and sizes count bytes of lanes, so a half type's array is at half of each. */
INLINE void load(vector *values, int width, uint64_t size, enum lanes lanes, kf_operand operand,
                 uint64_t offset) {
    const char *data = operand.data;
    if (lanes != MIXED || operand.type == KF_FLOAT32) {
        for (int i = 0; i < width; i++) values[i] = read_bytes(data + offset + i * size, size);
        return;
    }
    for (int i = 0; i < width; i++) {
        halves value = {0};
        memcpy(&value, data + offset / 2 + i * size / 2, size / 2);
        values[i] = operand.type == KF_FLOAT16 ? from_float16(value) : zero_extend(value) << 16;
    }
}

INLINE void store(const vector *values, int width, uint64_t size, enum lanes lanes, char *target,
                  int type, uint64_t offset) {
    if (lanes != MIXED || type == KF_FLOAT32) {
        for (int i = 0; i < width; i++) {
            vector value = values[i];
            memcpy(target + offset + i * size, &value, size);
        }
        return;
    }
    for (int i = 0; i < width; i++) {
        halves value =
            type == KF_FLOAT16 ? to_float16(values[i]) : keep_low_halves(to_bfloat16(values[i]));
        memcpy(target + offset / 2 + i * size / 2, &value, size / 2);
    }
}

/* The reciprocal of a power of two is exact, so multiplying by it is the same, but faster. */
INLINE void divide(vector *values, int width, enum lanes lanes, uint32_t divisor,
                   double reciprocal) {
    if (divisor & (divisor - 1)) {
        for (int i = 0; i < width; i++)
            values[i] = lanes == DOUBLES ? (vector)((float64s)values[i] / (double)divisor)
                                         : (vector)((float32s)values[i] / (float)divisor);
        return;
    }
    for (int i = 0; i < width; i++)
        values[i] = lanes == DOUBLES ? (vector)((float64s)values[i] * reciprocal)
                                     : (vector)((float32s)values[i] * (float)reciprocal);
}

INLINE vector is_nan(vector value, enum lanes lanes) {
    return lanes == DOUBLES ? (vector)((float64s)value != (float64s)value)
                            : (vector)((float32s)value != (float32s)value);
}

INLINE void replace_nans(vector *values, int width, enum lanes lanes) {
    vector found = {0};
    for (int i = 0; i < width; i++) found |= is_nan(values[i], lanes);
    if (__builtin_expect(!any_lane(found), 1)) return;
    vector nan = lanes == DOUBLES ? (vector)((uint64s){0} + 0x7FF8000000000000)
                                  : (uint32s){0} + 0x7FC00000;
    for (int i = 0; i < width; i++) values[i] = SELECT(is_nan(values[i], lanes), nan, values[i]);
}

/* Reduces `width` vectors of `size` bytes. It reads all before it writes, so the target and its
 * copy may be any of the operands. */
INLINE void reduce_vectors(reduction call, enum lanes lanes, combiner *combine, double reciprocal,
                           int width, uint64_t size, uint64_t offset) {
    vector results[UNROLL], next[UNROLL];
    load(results, width, size, lanes, call.operands[0], offset);
    for (int operand = 1; operand < call.operand_count; operand++) {
        load(next, width, size, lanes, call.operands[operand], offset);
        for (int i = 0; i < width; i++) results[i] = combine(results[i], next[i]);
    }
    if (lanes != INTEGERS) {
        if (call.divisor != 1) divide(results, width, lanes, call.divisor, reciprocal);
        replace_nans(results, width, lanes);
    }
    store(results, width, size, lanes, call.target, call.target_type, offset);
    if (call.copy) store(results, width, size, lanes, call.copy, call.target_type, offset);
}

/* It takes `call` by value, so that its fields can stay in registers. */
INLINE void reduce_strides(reduction call, enum lanes lanes, combiner *combine, uint64_t size) {
    double reciprocal = 1.0 / call.divisor;
    for (uint64_t offset = 0; offset < size; offset += STRIDE)
        reduce_vectors(call, lanes, combine, reciprocal, UNROLL, VECTOR_BYTES, offset);
}

/* The common case, a floating sum of two, with nothing left to look up inside the loop. */
INLINE void reduce_pair(reduction call, enum lanes lanes, combiner *combine, uint64_t size,
                        int type) {
    kf_operand pair[2] = {{call.operands[0].data, type}, {call.operands[1].data, type}};
    reduction known = {call.target, call.copy, pair, call.count, type, 2, KF_SUM, call.divisor};
    reduce_strides(known, lanes, combine, size);
}

/* What is left after the strides. One copy serves all kernels, to keep compilation short. */
static TARGET __attribute__((noinline)) void reduce_rest(const reduction *call, enum lanes lanes,
                                                         combiner *combine, uint64_t offset,
                                                         uint64_t size) {
    double reciprocal = 1.0 / call->divisor;
    for (; size - offset >= VECTOR_BYTES; offset += VECTOR_BYTES)
        reduce_vectors(*call, lanes, combine, reciprocal, 1, VECTOR_BYTES, offset);
    if (offset < size) reduce_vectors(*call, lanes, combine, reciprocal, 1, size - offset, offset);
}

INLINE void reduce_all(const reduction *call, enum lanes lanes, int op, combiner *combine,
                       uint64_t size) {
    uint64_t strides = size - size % STRIDE;
    if (strides) {
        int type = call->target_type;
        int is_pair = op == KF_SUM && lanes != INTEGERS && call->operand_count == 2 &&
                      (lanes != MIXED ||
                       (call->operands[0].type == type && call->operands[1].type == type));
        if (!is_pair)
            reduce_strides(*call, lanes, combine, strides);
        else if (lanes != MIXED)
            reduce_pair(*call, lanes, combine, strides, type);
        else if (type == KF_FLOAT16)
            reduce_pair(*call, lanes, combine, strides, KF_FLOAT16);
        else
            reduce_pair(*call, lanes, combine, strides, KF_BFLOAT16);
    }
    if (strides < size) reduce_rest(call, lanes, combine, strides, size);
}

/* `expression` combines the vectors `a` and `b`, which are of `type`. */
#define DEFINE_KERNEL(op, name, lanes, type, expression)                           \
    static inline TARGET vector combine_##name##_##op(vector left, vector right) { \
        type a = (type)left, b = (type)right;                                      \
        return (vector)(expression);                                               \
    }                                                                              \
    static TARGET void name##_##op(const reduction *call) {                        \
        uint64_t size = call->count * sizeof((type){0}[0]);                        \
        reduce_all(call, lanes, KF_##op, combine_##name##_##op, size);             \
    }

/* Unsigned arithmetic wraps, and gives the bits of signed results too. */
#define DEFINE_INTEGER_KERNELS(type)                                       \
    DEFINE_KERNEL(SUM, u##type, INTEGERS, u##type##s, a + b)               \
    DEFINE_KERNEL(PROD, u##type, INTEGERS, u##type##s, a * b)              \
    DEFINE_KERNEL(MIN, u##type, INTEGERS, u##type##s, SELECT(a < b, a, b)) \
    DEFINE_KERNEL(MAX, u##type, INTEGERS, u##type##s, SELECT(a > b, a, b)) \
    DEFINE_KERNEL(MIN, type, INTEGERS, type##s, SELECT(a < b, a, b))       \
    DEFINE_KERNEL(MAX, type, INTEGERS, type##s, SELECT(a > b, a, b))

#define DEFINE_FLOAT_KERNELS(name, lanes, type)                             \
    DEFINE_KERNEL(SUM, name, lanes, type, a + b)                            \
    DEFINE_KERNEL(PROD, name, lanes, type, a * b)                           \
    DEFINE_KERNEL(MIN, name, lanes, type, SELECT((a < b) | (a != a), a, b)) \
    DEFINE_KERNEL(MAX, name, lanes, type, SELECT((a > b) | (a != a), a, b))

DEFINE_KERNEL(MAX, boolean, INTEGERS, uint8s, ((a | b) != 0) & 1)
DEFINE_KERNEL(MIN, boolean, INTEGERS, uint8s, (a != 0) & (b != 0) & 1)
DEFINE_INTEGER_KERNELS(int8)
DEFINE_INTEGER_KERNELS(int16)
DEFINE_INTEGER_KERNELS(int32)
DEFINE_INTEGER_KERNELS(int64)
DEFINE_FLOAT_KERNELS(mixed, MIXED, float32s)
DEFINE_FLOAT_KERNELS(float32, FLOATS, float32s)
DEFINE_FLOAT_KERNELS(float64, DOUBLES, float64s)

#define REAL float
#define BITS int32_t
#define BITS_MAX INT32_MAX
#define NAME(name) name##_float32
#include "int8_kernels.h"

#define REAL double
#define BITS int64_t
#define BITS_MAX INT64_MAX
#define NAME(name) name##_float64
#include "int8_kernels.h"

/* In the order of `enum kf_op`. */
#define ROW(arithmetic, order) {arithmetic##_SUM, order##_MIN, order##_MAX, arithmetic##_PROD}

const kf_kernel_set SET = {
    SET_NAME,
    {
        [KF_BOOL] = {boolean_MAX, boolean_MIN, boolean_MAX, boolean_MIN},
        [KF_INT8] = ROW(uint8, int8),
        [KF_INT16] = ROW(uint16, int16),
        [KF_INT32] = ROW(uint32, int32),
        [KF_INT64] = ROW(uint64, int64),
        [KF_UINT8] = ROW(uint8, uint8),
        [KF_UINT16] = ROW(uint16, uint16),
        [KF_UINT32] = ROW(uint32, uint32),
        [KF_UINT64] = ROW(uint64, uint64),
        [KF_FLOAT16] = ROW(mixed, mixed),
        [KF_BFLOAT16] = ROW(mixed, mixed),
        [KF_FLOAT32] = ROW(float32, float32),
        [KF_FLOAT64] = ROW(float64, float64),
        [KF_COMPLEX64] = {NULL, kf_reduce_complex64, kf_reduce_complex64, kf_reduce_complex64},
        [KF_COMPLEX128] = {NULL, kf_reduce_complex128, kf_reduce_complex128, kf_reduce_complex128},
    },
    {pack_float32, pack_float64},
    {unpack_float32, unpack_float64},
};
