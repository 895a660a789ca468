/* Checks a path against known sums: it gets multiples of one pattern, and must add them up.
 *
 * The device must be current. Negative results are error codes. */
#pragma once
#include "cuda/runtime.h"

enum { CHECK_COUNT = 1 << 16, CHECK_BYTES = CHECK_COUNT * sizeof(float) };

typedef struct {
    int device;
    cuda_stream *stream;
    float *on_device, *on_host;
} sum_check;

/* Queues the copy of `multiple` times the pattern to `on_device`. */
int check_begin(sum_check *check, int device, cuda_stream *stream, int multiple);
/* Queues the copy back, after the path has been queued. */
int check_collect(sum_check *check);
/* 0 until that has arrived. Then 1 if it is `multiple` times the pattern, or an error. */
int check_compare(sum_check *check, int multiple);
