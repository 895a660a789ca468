/* A small CUDA runtime for tests, on a machine with four GPUs.
 *
 * Streams are queues that a thread runs late. Device memory faults when the host touches it: its
 * bytes live in a second mapping. It is stricter than CUDA in one way: a stream or event may only
 * be used while its device is current. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "fake_gpu.h"

/* A place in a stream: reached when that many of its commands have run. */
typedef struct {
    stream *stream;
    int64_t commands;
} place;

typedef struct command {
    enum kind kind;
    void *to, *from;
    size_t size;
    place awaited;
    int (*poll)(void *); /* of a kernel, which is `from` */
    int64_t due;
    struct command *next;
} command;

struct CUstream_st {
    int device, capturing;
    int64_t queued, run;
    command *first, *last;
    stream *next;
};

typedef struct CUevent_st {
    int device;
    place recorded;
} event;

typedef struct region {
    char *address, *bytes;
    size_t size;
    int device; /* -1: pinned host memory */
    struct region *next;
} region;

int64_t fake_device_synchronizes, fake_blocking_streams, fake_pinned_allocations, fake_pinned_bytes,
    fake_streams, fake_events, fake_loads, fake_stores, fake_contexts /* a bit per device */,
    fake_device_copies, fake_device_allocations, fake_ruined_captures;
int fake_host_is_device, fake_corrupt_loads, fake_corrupt_stores;
pthread_mutex_t fake_lock = PTHREAD_MUTEX_INITIALIZER;
__thread int fake_current_device;

static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static stream *streams, *legacy_streams[GPUS];
static region *regions;
static int64_t allowed[WAIT] = {-1, -1, -1, -1, -1};
static int captures;
static struct failure {
    char call[64];
    int after, code;
} cuda_failure, nccl_failure;
static __thread stream *thread_streams[GPUS];
static __thread int last_error, capture_mode;

#define REQUIRE(condition, code) if (!(condition)) return last_error = (code)
#define CALL                             \
    LOCKED;                              \
    int failed = fake_failure(__func__); \
    REQUIRE(!failed, failed);            \
    REQUIRE(fake_gpu(0) >= 0, cudaErrorNoDevice)
#define DEVICE_CALL CALL; fake_contexts |= 1 << fake_current_device
#define UNSAFE_IN_CAPTURE \
    fake_ruined_captures += captures && capture_mode == cudaStreamCaptureModeGlobal
#define REQUIRE_STREAM(queue) \
    REQUIRE(queue = fake_find_stream(queue, fake_current_device), cudaErrorInvalidResourceHandle)

static struct failure *failure_of(const char *call) {
    return strncmp(call, "nccl", 4) ? &cuda_failure : &nccl_failure;
}

int fake_failure(const char *call) {
    struct failure *failure = failure_of(call);
    return strcmp(call, failure->call) || failure->after-- != 0 ? 0 : failure->code;
}

/* Like CUDA, this reads the environment once, at the first call. */
int fake_gpu(int device) {
    static int visible[GPUS], count = -1;
    if (count < 0) {
        const char *listed = getenv("CUDA_VISIBLE_DEVICES");
        int limit = listed ? GPUS : atoi(getenv("FAKE_CUDA_DEVICES") ?: "2"), gpu, length;
        listed = listed ?: "0,1,2,3";
        for (count = 0; count < limit && sscanf(listed, "%d%n", &gpu, &length) == 1;) {
            if (gpu >= 0 && gpu < GPUS) visible[count++] = gpu;
            listed += length + (listed[length] == ',');
        }
    }
    return device >= 0 && device < count ? visible[device] : -1;
}

int fake_may_run(enum kind kind) { return allowed[kind] < 0 || (allowed[kind] && allowed[kind]--); }

void fake_pause(void) {
    pthread_mutex_unlock(&fake_lock);
    nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    pthread_mutex_lock(&fake_lock);
}

static int reached(place at) { return !at.stream || at.stream->run >= at.commands; }

static void synchronize(stream *queue) {
    for (place end = {queue, queue->queued}; !reached(end);) fake_pause();
}

static int run_first(stream *queue) {
    command *first = queue->first;
    if (first->kind == WAIT) {
        if (!reached(first->awaited)) return 0;
    } else if (first->kind == KERNEL) {
        if (!first->poll(first->from)) return 0;
    } else {
        if (microseconds() < first->due || !fake_may_run(first->kind)) return 0;
        memcpy(first->to, first->from, first->size);
        if (first->kind == LOAD ? fake_corrupt_loads : first->kind == STORE && fake_corrupt_stores)
            ((char *)first->to)[first->size / 2] ^= 0xFF;
        if (first->kind == PRODUCE) free(first->from);
    }
    queue->first = first->next;
    queue->run++;
    free(first);
    return 1;
}

static void *run_streams(void *unused) {
    for (;;) {
        int pending = 0, progressed = 0;
        pthread_mutex_lock(&fake_lock);
        for (stream *queue = streams; queue; queue = queue->next) {
            pending |= queue->first != NULL;
            if (queue->first) progressed |= run_first(queue);
        }
        if (!pending) pthread_cond_wait(&changed, &fake_lock);
        pthread_mutex_unlock(&fake_lock);
        if (!progressed) nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    }
    return unused;
}

static stream *new_stream(int device) {
    pthread_t thread;
    if (!streams) pthread_create(&thread, NULL, run_streams, NULL);
    stream *created = calloc(1, sizeof *created);
    *created = (stream){.device = device, .next = streams};
    return streams = created;
}

stream *fake_find_stream(stream *handle, int device) {
    if ((uintptr_t)handle <= 2) {
        stream **slot = ((uintptr_t)handle == 2 ? thread_streams : legacy_streams) + device;
        return *slot ? *slot : (*slot = new_stream(device));
    }
    for (stream *each = streams; each; each = each->next)
        if (each == handle && each->device == device) return each;
    return NULL;
}

static void enqueue(stream *queue, command what, int64_t delay) {
    command *added = malloc(sizeof *added);
    *added = what;
    added->due = microseconds() + delay;
    *(queue->first ? &queue->last->next : &queue->first) = added;
    queue->last = added;
    queue->queued++;
    pthread_cond_signal(&changed);
}

void fake_launch(stream *queue, int (*poll)(void *), void *kernel) {
    enqueue(queue, (command){.kind = KERNEL, .poll = poll, .from = kernel}, 0);
}

static region *find_region(const char *address, size_t size) {
    static region rest_of_host = {.device = 0};
    for (region *each = regions; each; each = each->next)
        if (overlap(address, 1, each->address, each->size))
            return size <= (size_t)(each->address + each->size - address) ? each : NULL;
    return fake_host_is_device && address ? &rest_of_host : NULL;
}

static char *bytes_at(const char *address, size_t size) {
    region *found = find_region(address, size);
    return found && found->bytes ? found->bytes + (address - found->address) : (char *)address;
}

char *fake_device_bytes(const void *address, size_t size, int device) {
    region *found = find_region(address, size);
    return found && found->device == device ? bytes_at(address, size) : NULL;
}

static void *add_region(size_t size, int device) {
    char *bytes = malloc(size);
    if (!bytes) return NULL;
    memset(bytes, POISON, size);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    char *address = device < 0 ? bytes : mmap(NULL, size, PROT_NONE, flags, -1, 0);
    region *added = malloc(sizeof *added);
    *added = (region){address, bytes, size, device, regions};
    regions = added;
    return address;
}

cudaError_t cudaGetDevice(int *device) { CALL; *device = fake_current_device; return 0; }
cudaError_t cudaGetLastError(void) { int code = last_error; last_error = 0; return code; }
cudaError_t cudaDeviceSynchronize(void) { CALL; fake_device_synchronizes++; return 0; }
cudaError_t cudaFreeHost(void *memory) { (void)memory; return cudaDeviceSynchronize(); }

const char *cudaGetErrorString(cudaError_t code) {
    return code == cudaErrorMemoryAllocation ? "out of memory" : "fake";
}

cudaError_t cudaGetDeviceCount(int *count) {
    CALL;
    for (*count = 0; fake_gpu(*count) >= 0;) ++*count;
    return 0;
}

cudaError_t cudaSetDevice(int device) {
    CALL;
    REQUIRE(fake_gpu(device) >= 0, cudaErrorInvalidDevice);
    fake_contexts |= 1 << (fake_current_device = device);
    return 0;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
    CALL;
    REQUIRE(fake_gpu(device) >= 0, cudaErrorInvalidDevice);
    int length = snprintf(text, size, "0000:%02X:00.0", 0x1A + fake_gpu(device));
    REQUIRE(length < size, cudaErrorInvalidValue);
    return 0;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    CALL;
    int wanted = *mode;
    REQUIRE(wanted >= 0 && wanted <= cudaStreamCaptureModeRelaxed, cudaErrorInvalidValue);
    *mode = capture_mode;
    capture_mode = wanted;
    return 0;
}

CUresult cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    LOCKED;
    *flags = 0;
    *active = fake_contexts >> device & 1;
    return 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *result, const void *address) {
    CALL;
    region *found = find_region(address, 1);
    memset(result, 0, 88); /* as much as version 13 writes */
    result->type = !found              ? cudaMemoryTypeUnregistered
                   : found->device < 0 ? cudaMemoryTypeHost
                                       : cudaMemoryTypeDevice;
    result->device = !found ? cudaInvalidDeviceId : found->device < 0 ? 0 : found->device;
    return 0;
}

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    DEVICE_CALL;
    UNSAFE_IN_CAPTURE;
    REQUIRE(flags == cudaHostAllocPortable, cudaErrorInvalidValue);
    REQUIRE(*memory = add_region(size, -1), cudaErrorMemoryAllocation);
    fake_pinned_allocations++;
    fake_pinned_bytes += size;
    return 0;
}

cudaError_t cudaMalloc(void **memory, size_t size) {
    DEVICE_CALL;
    UNSAFE_IN_CAPTURE;
    *memory = size ? add_region(size, fake_current_device) : NULL;
    REQUIRE(*memory || !size, cudaErrorMemoryAllocation);
    fake_device_allocations++;
    return 0;
}

/* Waits for the whole device. The address is never used again, so a later use of it fails. */
cudaError_t cudaFree(void *memory) {
    DEVICE_CALL;
    UNSAFE_IN_CAPTURE;
    if (!memory) return 0;
    region *found = find_region(memory, 1);
    REQUIRE(found && found->address == memory && found->device >= 0, cudaErrorInvalidValue);
    fake_device_synchronizes++;
    for (stream *each = streams; each; each = each->next)
        if (each->device == found->device) synchronize(each);
    free(found->bytes);
    found->size = 0;
    return 0;
}

cudaError_t cudaStreamCreateWithFlags(stream **created, unsigned flags) {
    DEVICE_CALL;
    *created = new_stream(fake_current_device);
    fake_streams++;
    fake_blocking_streams += flags != cudaStreamNonBlocking;
    return 0;
}

cudaError_t cudaStreamIsCapturing(stream *queue, enum cudaStreamCaptureStatus *status) {
    DEVICE_CALL;
    REQUIRE_STREAM(queue);
    *status = queue->capturing;
    return 0;
}

cudaError_t cudaStreamQuery(stream *queue) {
    DEVICE_CALL;
    UNSAFE_IN_CAPTURE;
    REQUIRE_STREAM(queue);
    REQUIRE(!queue->first, cudaErrorNotReady);
    return 0;
}

cudaError_t cudaStreamSynchronize(stream *queue) {
    DEVICE_CALL;
    UNSAFE_IN_CAPTURE;
    REQUIRE_STREAM(queue);
    synchronize(queue);
    return 0;
}

cudaError_t cudaStreamWaitEvent(stream *queue, event *awaited, unsigned flags) {
    DEVICE_CALL;
    REQUIRE(!flags, cudaErrorInvalidValue);
    REQUIRE_STREAM(queue);
    enqueue(queue, (command){.kind = WAIT, .awaited = awaited->recorded}, 0);
    return 0;
}

cudaError_t cudaEventCreateWithFlags(event **created, unsigned flags) {
    DEVICE_CALL;
    REQUIRE(flags == cudaEventDisableTiming, cudaErrorInvalidValue);
    *created = calloc(1, sizeof **created);
    (*created)->device = fake_current_device;
    fake_events++;
    return 0;
}

cudaError_t cudaEventRecord(event *marker, stream *queue) {
    DEVICE_CALL;
    REQUIRE(marker->device == fake_current_device, cudaErrorInvalidResourceHandle);
    REQUIRE_STREAM(queue);
    marker->recorded = (place){queue, queue->queued};
    return 0;
}

cudaError_t cudaEventQuery(event *marker) {
    DEVICE_CALL;
    UNSAFE_IN_CAPTURE;
    REQUIRE(marker->device == fake_current_device, cudaErrorInvalidResourceHandle);
    REQUIRE(reached(marker->recorded), cudaErrorNotReady);
    return 0;
}

/* A host end must be pinned, or a real copy would not be asynchronous. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind direction,
                            stream *queue) {
    DEVICE_CALL;
    REQUIRE_STREAM(queue);
    if (!size) return 0;
    region *target = find_region(to, size), *source = find_region(from, size);
    REQUIRE(target && source && (target->device >= 0 || source->device >= 0) &&
            !overlap(to, size, from, size), cudaErrorInvalidValue);
    enum kind kind = target->device < 0 ? LOAD : source->device < 0 ? STORE : DEVICE_COPY;
    unsigned actual = kind == LOAD    ? cudaMemcpyDeviceToHost
                      : kind == STORE ? cudaMemcpyHostToDevice
                                      : cudaMemcpyDeviceToDevice;
    REQUIRE((int)direction == cudaMemcpyDefault || direction == actual, cudaErrorInvalidValue);
    ++*(kind == LOAD ? &fake_loads : kind == STORE ? &fake_stores : &fake_device_copies);
    command copy = {.kind = kind, .to = bytes_at(to, size), .from = bytes_at(from, size)};
    copy.size = size;
    enqueue(queue, copy, DELAY_MICROSECONDS);
    return 0;
}

/* Never held back, counted or corrupted, so that it can check the other copies. */
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind direction) {
    DEVICE_CALL;
    UNSAFE_IN_CAPTURE;
    if (!size) return 0;
    int named = direction, both = named == cudaMemcpyDeviceToDevice;
    if (both || named == cudaMemcpyHostToDevice || find_region(to, 1))
        REQUIRE(find_region(to, size), cudaErrorInvalidValue);
    if (both || named == cudaMemcpyDeviceToHost || find_region(from, 1))
        REQUIRE(find_region(from, size), cudaErrorInvalidValue);
    synchronize(fake_find_stream(NULL, fake_current_device));
    memcpy(bytes_at(to, size), bytes_at(from, size), size);
    return 0;
}

/* The rest is for fake_cuda.py. */

void *fake_allocate(size_t size, int device) { LOCKED; return add_region(size, device); }
void *fake_new_stream(int device) { LOCKED; return new_stream(device); }
void fake_allow(int kind, int64_t commands) { LOCKED; allowed[kind] = commands; }

void fake_capture(stream *queue, int capturing) {
    LOCKED;
    captures += capturing - queue->capturing;
    queue->capturing = capturing;
}

void fake_read(void *to, char *from, size_t size) {
    LOCKED;
    memcpy(to, bytes_at(from, size), size);
}

void fake_fail(const char *call, int after, int code) {
    LOCKED;
    struct failure *failure = failure_of(call);
    *failure = (struct failure){.after = after, .code = code};
    strncpy(failure->call, call, sizeof failure->call - 1);
}

/* Writes at once if `queue` is NULL. Returns the stream that the handle stands for. */
void *fake_produce(stream *queue, char *to, const void *from, size_t size, int64_t delay) {
    LOCKED;
    if (!queue) {
        memcpy(bytes_at(to, size), from, size);
        return NULL;
    }
    if ((uintptr_t)queue <= 2) queue = fake_find_stream(queue, find_region(to, size)->device);
    void *kept = memcpy(malloc(size), from, size);
    enqueue(queue, (command){.kind = PRODUCE, .to = bytes_at(to, size), .from = kept, .size = size},
            delay);
    return queue;
}

/* Whether a stream, or any stream if NULL, has commands left. */
int fake_is_busy(stream *queue) {
    LOCKED;
    for (stream *each = streams; each; each = each->next)
        if (each->first && (!queue || each == queue)) return 1;
    return 0;
}
