/* Loads the CUDA runtime, and keeps our calls from disturbing its other users. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda/runtime.h"

const kf_cuda_calls *_Atomic kf_cuda;
static int forked;

static void note_fork(void) { forked = 1; }

static int find_calls(kf_cuda_calls *calls, void *library) {
#define FIND(result, name, ...) \
    if (!(calls->name = (result(*)(__VA_ARGS__))dlsym(library, "cuda" #name))) return 0;
    CUDA_CALLS(FIND)
#undef FIND
    return 1;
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
    /* Never closed: a runtime leaves threads and exit handlers behind. */
    void *library = dlopen(file, RTLD_NOW | (only_if_open ? RTLD_NOLOAD : 0));
    if (!library || !find_calls(&calls, library)) {
        const char *cause = dlerror();
        snprintf(reason, reason_size, "%s", cause ? cause : "it is not open");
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

int kf_cuda_enter(int device, int *previous) {
    *previous = -1;
    int current, error = CUDA(GetDevice, &current);
    if (error || current == device) return error;
    *previous = current;
    return CUDA(SetDevice, device);
}

void kf_cuda_leave(int previous) {
    if (previous < 0) return;
    /* Selecting a device creates its context. Every thread starts on device 0, so going back to
     * an unused one would cost that GPU hundreds of megabytes for each rank of the host. */
    unsigned flags;
    int active;
    if (kf_cuda->context_state && kf_cuda->context_state(previous, &flags, &active) == 0 && !active)
        return;
    CUDA(SetDevice, previous);
}
