/* A mirror stands in for a call's GPU arrays: pinned host memory, filled and emptied in segments.
 *
 * Each array is seen as equal rows, and collectives work through all rows from left to right.
 * Progress is therefore one number: how many bytes of every row. None of these functions blocks,
 * and any thread may call them, one at a time. Negative results are CUDA error codes, negated. */
#pragma once
#include <stdint.h>

typedef struct kf_mirror kf_mirror;

/* 1 once the first `row_bytes` of every input row are in host memory, else 0.
 * A number past the end of the row means all of it. */
int kf_mirror_loaded(kf_mirror *mirror, uint64_t row_bytes);

/* Starts copying to the device what is new of the first `row_bytes` of every output row. */
int kf_mirror_store(kf_mirror *mirror, uint64_t row_bytes);

/* 1 once every copy started so far has ended, else 0. */
int kf_mirror_settled(kf_mirror *mirror);
