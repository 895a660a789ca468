/* Loads the CUDA runtime when it is first needed. Nothing here needs CUDA to build. */
#pragma once
#include <stdint.h>

/* Our own errors, numbered clear of CUDA's and reported like them. */
enum kf_cuda_error {
    KF_CUDA_NOT_LOADED = 20001,
    KF_CUDA_FORKED,
    KF_CUDA_NOT_DEVICE_MEMORY,
    KF_CUDA_CAPTURING,
    KF_CUDA_PINNED_LIMIT,
    KF_CUDA_WRONG_SUMS,
    KF_CUDA_CHECK_TIMED_OUT
};

/* Adopts the runtime `file`, unless one is adopted already. With `only_if_open`, the process must
 * have the file open. Returns 0, or a negated error code and its description in `reason`:
 * KF_CUDA_NOT_LOADED if the file is not a runtime, or CUDA's own if it finds no GPU. */
int kf_cuda_load(const char *file, int only_if_open, char *reason, uint64_t reason_size);

/* CUDA's description of one of its errors, or NULL before a runtime is adopted. */
const char *kf_cuda_error_string(int code);

/* The pool of pinned memory does not grow past this. */
void kf_cuda_limit_pinned(uint64_t bytes);
