/* A mirror is a copy of a call's GPU arrays in pinned host memory, loaded and stored in segments.
 *
 * Each array is seen as equal rows, and collectives work through all rows from left to right.
 * Progress is therefore one number: how many bytes of every row. None of these functions blocks,
 * and any thread may call them, one at a time. Negative results are CUDA error codes, negated. */
#pragma once
#include <stdint.h>
#include "device_array.h"

typedef struct kf_mirror kf_mirror;

/* 1 once the first `row_bytes` of every input row are in host memory, else 0.
 * A number past the end of the row means all of it. */
int kf_mirror_loaded(kf_mirror *mirror, uint64_t row_bytes);

/* Starts copying to the device what is new of the first `row_bytes` of every output row.
 * A copy that is small, or could not run yet, is left to a later call or to kf_mirror_settled. */
int kf_mirror_store(kf_mirror *mirror, uint64_t row_bytes);

/* 1 once every copy asked for so far has ended, else 0. */
int kf_mirror_settled(kf_mirror *mirror);

/* Either array may be NULL, but not empty. They must stay open for as long as the mirror is. */
typedef struct {
    const kf_device_array *source, *target;
    uint64_t source_rows, target_rows; /* at least 1, and they divide the sizes */
    /* Whether arrays of the same address and size share their host memory. No byte of it may then
     * be written before kf_mirror_loaded has reported that byte. */
    int may_share;
} kf_mirror_arrays;

/* Starts loading the source. Blocks while the pool of pinned memory grows. */
int kf_mirror_open(const kf_mirror_arrays *arrays, kf_mirror **opened);

/* The host memory, or NULL for an absent array. */
void *kf_mirror_source(kf_mirror *mirror);
void *kf_mirror_target(kf_mirror *mirror);

/* Drops the stores that have not started, and waits briefly for those that have. Host memory is
 * reused only after its copies have ended. */
void kf_mirror_close(kf_mirror *mirror);
