/* A kernel set is the reduction kernels as compiled for one instruction set. */
#pragma once
#include "reduce.h"

/* Takes the arguments of kf_reduce, but for the op, which is compiled in. */
typedef void kf_kernel(void *target, int target_type, const kf_operand *operands,
                       int operand_count, uint64_t count, uint32_t divisor);

typedef struct {
    const char *name;
    /* By type and op. The half types' rows take any mixture of a half type and float32. */
    kf_kernel *kernels[KF_FLOAT64 + 1][KF_PROD + 1];
} kf_kernel_set;

extern const kf_kernel_set kf_kernels_avx512, kf_kernels_avx2, kf_kernels_neon, kf_kernels_portable;

/* The minimum, maximum or product of complex numbers, which all sets share. */
void kf_reduce_complex(void *target, int type, const kf_operand *operands, int operand_count,
                       uint64_t count, int op, uint32_t divisor);
