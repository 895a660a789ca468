/* The reduction kernels, compiled once for each instruction set.
 *
 * The including file defines SET, SET_NAME, any_lane and four conversions: zero_extend,
 * keep_low_halves, from_float16 and to_float16. Three rules make the bits the same in every set:
 *   - a lane never meets another lane, and operands are combined in their order;
 *   - the end of an array goes through the same instructions, padded with zeros;
 *   - every NaN is stored as NumPy's `nan`, since processors differ in which NaN they produce. */
#include "kernel_set.h"

/* Vectors reduced side by side. They hide an addition's latency and the loop over operands. */
enum { UNROLL = 4, STRIDE = UNROLL * VECTOR_BYTES };

typedef vector combiner(vector left, vector right);

#define DEFINE_COMBINER(name, type, expression)                    \
    static inline TARGET vector name(vector left, vector right) { \
        type a = (type)left, b = (type)right;                      \
        return (vector)(expression);                               \
    }

/* Unsigned arithmetic wraps, and gives the bits of signed results too. */
#define DEFINE_INTEGER_COMBINERS(bits)                                  \
    DEFINE_COMBINER(sum_uint##bits, uint##bits##s, a + b)               \
    DEFINE_COMBINER(prod_uint##bits, uint##bits##s, a * b)              \
    DEFINE_COMBINER(min_uint##bits, uint##bits##s, SELECT(a < b, a, b)) \
    DEFINE_COMBINER(max_uint##bits, uint##bits##s, SELECT(a > b, a, b)) \
    DEFINE_COMBINER(min_int##bits, int##bits##s, SELECT(a < b, a, b))   \
    DEFINE_COMBINER(max_int##bits, int##bits##s, SELECT(a > b, a, b))

#define DEFINE_FLOAT_COMBINERS(bits)                                                    \
    DEFINE_COMBINER(sum_float##bits, float##bits##s, a + b)                             \
    DEFINE_COMBINER(prod_float##bits, float##bits##s, a * b)                            \
    DEFINE_COMBINER(min_float##bits, float##bits##s, SELECT((a < b) | (a != a), a, b)) \
    DEFINE_COMBINER(max_float##bits, float##bits##s, SELECT((a > b) | (a != a), a, b))

DEFINE_COMBINER(either, uint8s, ((a | b) != 0) & 1)
DEFINE_COMBINER(both, uint8s, (a != 0) & (b != 0) & 1)
DEFINE_INTEGER_COMBINERS(8)
DEFINE_INTEGER_COMBINERS(16)
DEFINE_INTEGER_COMBINERS(32)
DEFINE_INTEGER_COMBINERS(64)
DEFINE_FLOAT_COMBINERS(32)
DEFINE_FLOAT_COMBINERS(64)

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

/* A call, as kf_reduce describes it. */
typedef struct {
    void *target;
    int target_type;
    const kf_operand *operands;
    int operand_count;
    uint32_t divisor;
} reduction;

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

/* Reduces `width` vectors of `size` bytes. It reads all before it writes, so the target may be
 * any of the operands. */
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
}

INLINE void reduce_strides(reduction call, enum lanes lanes, combiner *combine, uint64_t size) {
    double reciprocal = 1.0 / call.divisor;
    for (uint64_t offset = 0; offset < size; offset += STRIDE)
        reduce_vectors(call, lanes, combine, reciprocal, UNROLL, VECTOR_BYTES, offset);
}

/* The common case, a floating sum of two, with nothing left to look up inside the loop. */
INLINE void reduce_pair(reduction call, enum lanes lanes, combiner *combine, uint64_t size,
                        int type) {
    kf_operand pair[2] = {{call.operands[0].data, type}, {call.operands[1].data, type}};
    reduce_strides((reduction){call.target, type, pair, 2, call.divisor}, lanes, combine, size);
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

INLINE void reduce_all(reduction call, enum lanes lanes, combiner *combine, uint64_t size) {
    uint64_t strides = size - size % STRIDE;
    if (strides) {
        int type = call.target_type;
        int is_pair = (combine == sum_float32 || combine == sum_float64) &&
                      call.operand_count == 2 &&
                      (lanes != MIXED ||
                       (call.operands[0].type == type && call.operands[1].type == type));
        if (!is_pair)
            reduce_strides(call, lanes, combine, strides);
        else if (lanes != MIXED)
            reduce_pair(call, lanes, combine, strides, type);
        else if (type == KF_FLOAT16)
            reduce_pair(call, lanes, combine, strides, KF_FLOAT16);
        else
            reduce_pair(call, lanes, combine, strides, KF_BFLOAT16);
    }
    if (strides < size) {
        reduction copy = call; /* so that `call` can stay in registers */
        reduce_rest(&copy, lanes, combine, strides, size);
    }
}

#define DEFINE_KERNEL(name, lanes, bits, combine)                                               \
    static TARGET void reduce_##name(void *target, int target_type, const kf_operand *operands, \
                                     int operand_count, uint64_t count, uint32_t divisor) {     \
        reduction call = {target, target_type, operands, operand_count, divisor};               \
        reduce_all(call, lanes, combine, count * (bits / 8));                                   \
    }

#define DEFINE_KERNELS(name, lanes, bits, type)         \
    DEFINE_KERNEL(sum_##name, lanes, bits, sum_##type) \
    DEFINE_KERNEL(min_##name, lanes, bits, min_##type) \
    DEFINE_KERNEL(max_##name, lanes, bits, max_##type) \
    DEFINE_KERNEL(prod_##name, lanes, bits, prod_##type)

#define DEFINE_INTEGER_KERNELS(bits)                            \
    DEFINE_KERNELS(uint##bits, INTEGERS, bits, uint##bits)      \
    DEFINE_KERNEL(min_int##bits, INTEGERS, bits, min_int##bits) \
    DEFINE_KERNEL(max_int##bits, INTEGERS, bits, max_int##bits)

DEFINE_KERNEL(either, INTEGERS, 8, either)
DEFINE_KERNEL(both, INTEGERS, 8, both)
DEFINE_INTEGER_KERNELS(8)
DEFINE_INTEGER_KERNELS(16)
DEFINE_INTEGER_KERNELS(32)
DEFINE_INTEGER_KERNELS(64)
DEFINE_KERNELS(mixed, MIXED, 32, float32)
DEFINE_KERNELS(float32, FLOATS, 32, float32)
DEFINE_KERNELS(float64, DOUBLES, 64, float64)

#define ROW(arithmetic, order)                                           \
    {[KF_SUM] = reduce_sum_##arithmetic, [KF_MIN] = reduce_min_##order, \
     [KF_MAX] = reduce_max_##order, [KF_PROD] = reduce_prod_##arithmetic}

const kf_kernel_set SET = {
    SET_NAME,
    {
        [KF_BOOL] = {[KF_SUM] = reduce_either, [KF_MIN] = reduce_both,
                     [KF_MAX] = reduce_either, [KF_PROD] = reduce_both},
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
    },
};
