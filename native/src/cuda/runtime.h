/* The part of the CUDA runtime that we use. It is the same in versions 12 and 13. */
#pragma once
#include <stddef.h>

#include "cuda_loader.h"

typedef struct CUstream_st cuda_stream;
typedef struct CUevent_st cuda_event;

typedef struct {
    int type;
    int device;
    void *rest[32]; /* 2 words in version 12, 10 in version 13 */
} cuda_pointer_attributes;

enum {
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NO_DEVICE = 100,
    CUDA_INVALID_DEVICE = 101,
    CUDA_NOT_READY = 600,
    CUDA_MEMORY_UNREGISTERED = 0,
    CUDA_HOST_ALLOC_PORTABLE = 1,
    CUDA_STREAM_NON_BLOCKING = 1,
    CUDA_EVENT_NO_TIMING = 2,
    CUDA_COPY_INFER_DIRECTION = 4,
    CUDA_CAPTURE_RELAXED = 2,
    CUDA_LEGACY_STREAM = 1,
};

/* None of these waits for the device. Freeing memory does, which is why it is missing. */
#define CUDA_CALLS(CALL)                                                     \
    CALL(int, GetDeviceCount, int *)                                         \
    CALL(int, GetDevice, int *)                                              \
    CALL(int, SetDevice, int)                                                \
    CALL(int, GetLastError, void)                                            \
    CALL(const char *, GetErrorString, int)                                  \
    CALL(int, PointerGetAttributes, cuda_pointer_attributes *, const void *) \
    CALL(int, DeviceGetPCIBusId, char *, int, int)                           \
    CALL(int, ThreadExchangeStreamCaptureMode, int *)                        \
    CALL(int, Malloc, void **, size_t)                                       \
    CALL(int, HostAlloc, void **, size_t, unsigned)                          \
    CALL(int, MemcpyAsync, void *, const void *, size_t, int, cuda_stream *) \
    CALL(int, StreamCreateWithFlags, cuda_stream **, unsigned)               \
    CALL(int, StreamIsCapturing, cuda_stream *, int *)                       \
    CALL(int, StreamWaitEvent, cuda_stream *, cuda_event *, unsigned)        \
    CALL(int, StreamQuery, cuda_stream *)                                    \
    CALL(int, EventCreateWithFlags, cuda_event **, unsigned)                 \
    CALL(int, EventRecord, cuda_event *, cuda_stream *)                      \
    CALL(int, EventQuery, cuda_event *)

typedef struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    CUDA_CALLS(DECLARE)
#undef DECLARE
    /* The driver's cuDevicePrimaryCtxGetState, or NULL. */
    int (*context_state)(int device, unsigned *flags, int *active);
} kf_cuda_calls;

extern const kf_cuda_calls *_Atomic kf_cuda;

/* Makes a call, and returns 0 or a negated error code. */
#define CUDA(name, ...) kf_cuda_result(kf_cuda->name(__VA_ARGS__))
int kf_cuda_result(int code);

/* 0 if this process may call the runtime, else a negated error code. */
int kf_cuda_usable(void);

enum { KF_MAX_DEVICES = 256 };

/* What a thread had before it entered. -1 for what has not changed. */
typedef struct {
    int device, capture_mode;
} cuda_scope;

/* Make `device` the thread's current one, and undo that. Leave even if entering failed.
 * In between, its calls do not ruin a graph that another thread is capturing. */
int kf_cuda_enter(int device, cuda_scope *previous);
void kf_cuda_leave(cuda_scope previous);

/* Creates the event if it is NULL. */
int kf_cuda_record(cuda_event **event, cuda_stream *stream);

/* 0 means the legacy stream or the per-thread one, depending on how its user was built. */
static inline cuda_stream *kf_cuda_stream(uint64_t handle) {
    return (cuda_stream *)(uintptr_t)(handle ? handle : CUDA_LEGACY_STREAM);
}
