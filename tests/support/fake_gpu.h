/* What the fake CUDA runtime and the fake NCCL share. With NVIDIA_HEADERS they take their types
 * from the real headers, which then hold their signatures and constants to the real ones. */
#pragma once
#include <pthread.h>
#include <stdint.h>
#include <time.h>

#ifdef NVIDIA_HEADERS
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>
#define CONSTANT(name, value) _Static_assert(name == value, #name);
#else
#define CONSTANT(name, value) enum { name = value };
typedef unsigned cudaError_t, CUresult, ncclResult_t, ncclDataType_t, ncclRedOp_t;
enum cudaMemcpyKind { SOME_DIRECTION };
enum cudaStreamCaptureMode { SOME_MODE };
enum cudaStreamCaptureStatus { SOME_STATUS };
struct cudaPointerAttributes { int type, device; };
typedef struct { char internal[128]; } ncclUniqueId;
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
} ncclConfig_t;
#define NCCL_API_MAGIC 0xcafebeef
#endif

CONSTANT(cudaErrorInvalidValue, 1) CONSTANT(cudaErrorMemoryAllocation, 2)
CONSTANT(cudaErrorNoDevice, 100) CONSTANT(cudaErrorInvalidDevice, 101)
CONSTANT(cudaErrorInvalidResourceHandle, 400) CONSTANT(cudaErrorNotReady, 600)
CONSTANT(cudaMemoryTypeUnregistered, 0) CONSTANT(cudaMemoryTypeHost, 1)
CONSTANT(cudaMemoryTypeDevice, 2) CONSTANT(cudaInvalidDeviceId, -2)
CONSTANT(cudaMemcpyHostToDevice, 1) CONSTANT(cudaMemcpyDeviceToHost, 2)
CONSTANT(cudaMemcpyDeviceToDevice, 3) CONSTANT(cudaMemcpyDefault, 4)
CONSTANT(cudaStreamCaptureModeGlobal, 0) CONSTANT(cudaStreamCaptureModeRelaxed, 2)
CONSTANT(cudaHostAllocPortable, 1) CONSTANT(cudaStreamNonBlocking, 1)
CONSTANT(cudaEventDisableTiming, 2)
CONSTANT(ncclSystemError, 2) CONSTANT(ncclInvalidUsage, 5) CONSTANT(ncclInProgress, 7)
CONSTANT(ncclProd, 1) CONSTANT(ncclMax, 2) CONSTANT(ncclMin, 3) CONSTANT(ncclAvg, 4)
CONSTANT(ncclInt8, 0) CONSTANT(ncclUint8, 1) CONSTANT(ncclInt32, 2) CONSTANT(ncclUint32, 3)
CONSTANT(ncclInt64, 4) CONSTANT(ncclUint64, 5) CONSTANT(ncclFloat16, 6) CONSTANT(ncclFloat32, 7)
CONSTANT(ncclFloat64, 8) CONSTANT(ncclBfloat16, 9)

enum { GPUS = 4, POISON = 0xDB, DELAY_MICROSECONDS = 1000 };
enum kind { LOAD, STORE, PRODUCE, KERNEL, DEVICE_COPY, WAIT };
typedef struct CUstream_st stream;

/* One lock guards both libraries. */
extern pthread_mutex_t fake_lock;
static inline void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&fake_lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&fake_lock)

static inline int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline int overlap(const char *a, size_t a_size, const char *b, size_t b_size) {
    return a_size && b_size && a < b + b_size && b < a + a_size;
}

/* The rest needs the lock. */

extern __thread int fake_current_device;
/* The physical GPU behind a device number, or -1. */
int fake_gpu(int device);
/* Both give NULL for what does not belong to `device`. */
stream *fake_find_stream(stream *handle, int device);
char *fake_device_bytes(const void *address, size_t size, int device);
/* Once the stream has reached the kernel, it calls `poll` until that returns 1. */
void fake_launch(stream *queue, int (*poll)(void *), void *kernel);
/* Uses up one of the commands that `allow` permits. */
int fake_may_run(enum kind kind);
/* The code that `fail` has asked this call to return, or 0. */
int fake_failure(const char *call);
/* Lets other threads have the lock for a moment. */
void fake_pause(void);
