/* Loads the CUDA runtime and NCCL, and keeps our calls from disturbing their other users. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "communicator.h"
#include "cuda/nccl_api.h"

const kf_cuda_calls *_Atomic kf_cuda;
const kf_nccl_calls *_Atomic kf_nccl;
static int forked;

static void note_fork(void) { forked = 1; }

/* Never closed: these libraries leave threads and exit handlers behind. */
static void *open_library(const char *file, int only_if_open) {
    return dlopen(file, RTLD_NOW | (only_if_open ? RTLD_NOLOAD : 0));
}

static void explain_not_loaded(char *reason, uint64_t reason_size) {
    const char *cause = dlerror();
    snprintf(reason, reason_size, "%s", cause ? cause : "it is not open");
}

#define FIND(symbol, field) &&(calls.field = (__typeof__(calls.field))dlsym(library, symbol))
#define FIND_CUDA(result, name, ...) FIND("cuda" #name, name)
#define FIND_NCCL(result, name, ...) FIND("nccl" #name, name)

int kf_nccl_load(const char *file, int only_if_open, char *reason, uint64_t reason_size) {
    if (kf_nccl) return kf_nccl->version;
    kf_nccl_calls calls = {0}, *kept;
    void *library = open_library(file, only_if_open);
    if (!(library NCCL_CALLS(FIND_NCCL)) || calls.GetVersion(&calls.version) ||
        !(kept = malloc(sizeof calls))) {
        explain_not_loaded(reason, reason_size);
        return 0;
    }
    *kept = calls;
    const kf_nccl_calls *none = NULL;
    if (!atomic_compare_exchange_strong(&kf_nccl, &none, kept)) free(kept);
    return kf_nccl->version;
}

/* The runtime has loaded the driver by now, unless it is linked to it. */
static void find_driver_call(kf_cuda_calls *calls, void *library) {
    const char *name = "cuDevicePrimaryCtxGetState";
    void *call = dlsym(library, name);
    void *driver = call ? NULL : dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    calls->context_state = (int (*)(int, unsigned *, int *))(driver ? dlsym(driver, name) : call);
}

int kf_cuda_load(const char *file, int only_if_open, char *reason, uint64_t reason_size) {
    if (kf_cuda) return 0;
    kf_cuda_calls calls;
    void *library = open_library(file, only_if_open);
    if (!(library CUDA_CALLS(FIND_CUDA))) {
        explain_not_loaded(reason, reason_size);
        return -KF_CUDA_NOT_LOADED;
    }

    int count = 0; /* left unwritten when there is no driver */
    int code = calls.GetDeviceCount(&count);
    if (code == 0 && count == 0) code = CUDA_NO_DEVICE;
    kf_cuda_calls *kept = code ? NULL : malloc(sizeof calls);
    if (!kept) {
        if (code == 0) code = CUDA_OUT_OF_MEMORY;
        calls.GetLastError();
        snprintf(reason, reason_size, "%s", calls.GetErrorString(code));
        return -code;
    }
    find_driver_call(&calls, library);
    *kept = calls;

    pthread_atfork(NULL, NULL, note_fork);
    const kf_cuda_calls *none = NULL;
    if (!atomic_compare_exchange_strong(&kf_cuda, &none, kept)) free(kept);
    return 0;
}

const char *kf_cuda_error_string(int code) {
    return kf_cuda ? kf_cuda->GetErrorString(code) : NULL;
}

int kf_cuda_usable(void) { return forked ? -KF_CUDA_FORKED : kf_cuda ? 0 : -KF_CUDA_NOT_LOADED; }

int kf_cuda_result(int code) {
    /* The runtime may be the framework's, which would take a pending error for its own. */
    if (code) kf_cuda->GetLastError();
    return -code;
}

int kf_cuda_enter(int device, cuda_scope *previous) {
    *previous = (cuda_scope){-1, -1};
    if (device >= KF_MAX_DEVICES) return -CUDA_INVALID_DEVICE;
    int current, mode = CUDA_CAPTURE_RELAXED, error = CUDA(GetDevice, &current);
    if (!error && current != device) {
        previous->device = current;
        error = CUDA(SetDevice, device);
    }
    if (!error && !(error = CUDA(ThreadExchangeStreamCaptureMode, &mode)))
        previous->capture_mode = mode;
    return error;
}

void kf_cuda_leave(cuda_scope previous) {
    if (previous.capture_mode >= 0) CUDA(ThreadExchangeStreamCaptureMode, &previous.capture_mode);
    if (previous.device < 0) return;
    /* Selecting a device creates its context. Every thread starts on device 0, so going back to
     * an unused one would cost that GPU hundreds of megabytes for each rank of the host. */
    unsigned flags;
    int device = previous.device, active;
    if (kf_cuda->context_state && kf_cuda->context_state(device, &flags, &active) == 0 && !active)
        return;
    CUDA(SetDevice, device);
}

int kf_cuda_record(cuda_event **event, cuda_stream *stream) {
    if (!*event) {
        cuda_event *created;
        int error = CUDA(EventCreateWithFlags, &created, CUDA_EVENT_NO_TIMING);
        if (error) return error;
        *event = created;
    }
    return CUDA(EventRecord, *event, stream);
}
