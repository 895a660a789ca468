/* What one rank asks of NCCL in one collective call, as read-only data. */
#pragma once
#include <stdint.h>

/* These two have NCCL's own numbers. */
enum kf_nccl_type {
    KF_NCCL_INT8, KF_NCCL_UINT8, KF_NCCL_INT32, KF_NCCL_UINT32, KF_NCCL_INT64, KF_NCCL_UINT64,
    KF_NCCL_FLOAT16, KF_NCCL_FLOAT32, KF_NCCL_FLOAT64, KF_NCCL_BFLOAT16
};
enum kf_nccl_op { KF_NCCL_SUM, KF_NCCL_PROD, KF_NCCL_MAX, KF_NCCL_MIN, KF_NCCL_AVG };

enum kf_nccl_function {
    KF_NCCL_ALL_REDUCE, KF_NCCL_REDUCE, KF_NCCL_BROADCAST, KF_NCCL_ALL_GATHER,
    KF_NCCL_REDUCE_SCATTER, KF_NCCL_SEND, KF_NCCL_RECEIVE
};

typedef struct {
    int function;
    int peer; /* or the root */
    uint64_t count, input_offset_bytes, output_offset_bytes;
} kf_nccl_step;

/* Its steps make one NCCL group, so they run at once. There are at most two for each rank. */
typedef struct {
    int type, op;
    const kf_nccl_step *steps;
    int step_count;
} kf_nccl_program;
