/* A kernel set is the reduction kernels as compiled for one instruction set. */
#pragma once
#include "reduce.h"

/* The arguments of reduce_and_copy. */
typedef struct {
    void *target, *copy;
    const kf_operand *operands;
    uint64_t count;
    int target_type, operand_count, op;
    uint32_t divisor;
} reduction;

typedef void kf_kernel(const reduction *call);

typedef struct {
    const char *name;
    /* By type and op. The half types' rows take any mixture of a half type and float32. */
    kf_kernel *kernels[KF_COMPLEX128 + 1][KF_PROD + 1];
    /* For one block of float32, and of float64. */
    void (*pack[2])(char *packed, const void *values, void *errors, uint64_t count);
    void (*unpack[2])(void *values, const char *packed, uint64_t count);
} kf_kernel_set;

extern const kf_kernel_set kf_kernels_avx512, kf_kernels_avx2, kf_kernels_neon, kf_kernels_portable;

/* The minimum, maximum or product of complex numbers, which all sets share. They make no copy. */
kf_kernel kf_reduce_complex64, kf_reduce_complex128;
