/* One group's NCCL communicator, with the stream and the thread that it has to itself.
 *
 * The engine connects it, and gives it calls to launch. Launches are numbered from 1, and end in
 * that order. Any thread may call these functions, and none of them blocks. */
#pragma once
#include <stdint.h>

typedef struct kf_communicator kf_communicator;

/* Adopts the library `file`, as kf_cuda_load does. Returns its version, or 0 and the `reason`. */
int kf_nccl_load(const char *file, int only_if_open, char *reason, uint64_t reason_size);

typedef struct {
    int rank, size, device;
    uint64_t group;         /* the same on all of its ranks, and on no other group's */
    uint64_t gpu;           /* the same on ranks that share a GPU */
    double connect_seconds; /* for connecting and the check */
} kf_communicator_setup;

/* All ranks come to the same verdict, in the same call. */
enum kf_verdict { KF_UNTRIED, KF_PROVEN, KF_GPU_SHARED, KF_VERSIONS_DIFFER, KF_CHECK_FAILED };

typedef struct {
    int verdict;
    int rank; /* one that a verdict against NCCL is about */
    uint64_t launches, finished;
    uint64_t newest_order; /* the newest launch's place among the engine's calls */
    /* NULL, or why it is aborted: empty if it was told to. `finished` then grows no more. */
    const char *failure;
    int is_running; /* its thread, and so perhaps its kernels */
} kf_communicator_status;

/* Needs kf_nccl_load to have succeeded, and starts nothing. NULL if memory is short. */
kf_communicator *kf_communicator_new(const kf_communicator_setup *setup);
kf_communicator_status kf_communicator_look(kf_communicator *communicator);
/* Makes later work on `stream` wait for a launch. Returns 0 or a negated CUDA error code, or 1 for
 * a stopped call whose kernel may yet be queued. */
int kf_communicator_order(kf_communicator *communicator, uint64_t launch, uint64_t stream);
void kf_communicator_abort(kf_communicator *communicator);
/* Has its thread end, after the engine is closed. That aborts any launch that has not finished. */
void kf_communicator_close(kf_communicator *communicator);
void kf_communicator_free(kf_communicator *communicator);
