/* Element-wise reduction. Every collective does its arithmetic through kf_reduce. */
#pragma once
#include <stdint.h>

enum kf_type {
    KF_BOOL,
    KF_INT8, KF_INT16, KF_INT32, KF_INT64,
    KF_UINT8, KF_UINT16, KF_UINT32, KF_UINT64,
    KF_FLOAT16, KF_BFLOAT16, KF_FLOAT32, KF_FLOAT64,
    KF_COMPLEX64, KF_COMPLEX128
};

/* An average is a sum with a divisor. */
enum kf_op { KF_SUM, KF_MIN, KF_MAX, KF_PROD };

typedef struct {
    const void *data;
    int type;
} kf_operand;

uint64_t kf_type_size(int type);

/* The type that partial results are kept in: float32 for the half types, else `type` itself. */
int kf_partial_type(int type);

/* target = (((operands[0] op operands[1]) op operands[2]) ...) / divisor, rounded once.
 *
 * All types share one partial type. A single operand is a copy or a conversion. `target` may be
 * exactly one of the operands, if of the same type. No pointer needs to be aligned. A divisor of 1
 * divides nothing, and any other needs a floating or complex type. */
void kf_reduce(void *target, int target_type, const kf_operand *operands, int operand_count,
               uint64_t count, int op, uint32_t divisor);

/* The instruction sets that this processor can reduce with, best first, then NULL.
 * All give the same bits. The best is in use until another is selected. */
const char *kf_instructions_available(int index);
const char *kf_instructions_selected(void);
/* How payloads are copied and checksummed on this processor. */
const char *kf_copy_method(void);
const char *kf_checksum_method(void);

/* Returns 0, or -1 if `name` is not available. */
int kf_instructions_select(const char *name);
