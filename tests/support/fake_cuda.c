/* A small CUDA runtime for tests, with two devices.
 *
 * Streams are queues that a thread runs late. Device memory faults when the host touches it: its
 * bytes live in a second mapping. It is stricter than CUDA in one way: a stream or event may only
 * be used while its device is current. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { DEVICES = 2, POISON = 0xDB, COPY_DELAY_MICROSECONDS = 1000 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, BAD_HANDLE = 400, BUSY = 600 };
enum kind { LOAD, STORE, PRODUCE, WAIT };

typedef struct stream stream;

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
    int64_t due;
    struct command *next;
} command;

struct stream {
    int device, capturing;
    int64_t queued, run;
    command *first, *last;
    stream *next;
};

typedef struct {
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
    fake_streams, fake_events, fake_loads, fake_stores, fake_contexts /* a bit per device */;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static stream *streams, *legacy_streams[DEVICES];
static region *regions;
static int64_t allowed[WAIT] = {-1, -1, -1};
static char failing_call[64];
static int failing_after, failing_code;
static __thread stream *thread_streams[DEVICES];
static __thread int current_device, last_error;

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
#define REQUIRE(condition, code) if (!(condition)) return last_error = (code)
#define CALL LOCKED; REQUIRE(strcmp(__func__, failing_call) || failing_after-- != 0, failing_code)
#define DEVICE_CALL CALL; fake_contexts |= 1 << current_device

static int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static int reached(place at) { return !at.stream || at.stream->run >= at.commands; }

static int run_first(stream *queue) {
    command *first = queue->first;
    if (first->kind == WAIT) {
        if (!reached(first->awaited)) return 0;
    } else {
        if (allowed[first->kind] == 0 || microseconds() < first->due) return 0;
        if (allowed[first->kind] > 0) allowed[first->kind]--;
        memcpy(first->to, first->from, first->size);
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
        pthread_mutex_lock(&lock);
        for (stream *queue = streams; queue; queue = queue->next) {
            pending |= queue->first != NULL;
            if (queue->first) progressed |= run_first(queue);
        }
        if (!pending) pthread_cond_wait(&changed, &lock);
        pthread_mutex_unlock(&lock);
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

/* NULL unless `handle` is a stream of the current device. */
static stream *find_stream(stream *handle) {
    if ((uintptr_t)handle <= 2) {
        stream **slot = ((uintptr_t)handle == 2 ? thread_streams : legacy_streams) + current_device;
        return *slot ? *slot : (*slot = new_stream(current_device));
    }
    for (stream *each = streams; each; each = each->next)
        if (each == handle && each->device == current_device) return each;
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

static region *find_region(const char *address, size_t size) {
    for (region *each = regions; each; each = each->next)
        if (address >= each->address && address + size <= each->address + each->size) return each;
    return NULL;
}

static char *bytes_at(const char *address, size_t size) {
    region *found = find_region(address, size);
    return found->bytes + (address - found->address);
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

int cudaGetDeviceCount(int *count) { CALL; *count = DEVICES; return 0; }
int cudaGetDevice(int *device) { CALL; *device = current_device; return 0; }
int cudaGetLastError(void) { int code = last_error; last_error = 0; return code; }
int cudaDeviceSynchronize(void) { CALL; fake_device_synchronizes++; return 0; }
int cudaFreeHost(void *memory) { (void)memory; return cudaDeviceSynchronize(); }

const char *cudaGetErrorString(int code) {
    return code == OUT_OF_MEMORY ? "out of memory" : "fake";
}

int cudaSetDevice(int device) {
    CALL;
    REQUIRE(device >= 0 && device < DEVICES, INVALID_DEVICE);
    fake_contexts |= 1 << (current_device = device);
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    LOCKED;
    *flags = 0;
    *active = fake_contexts >> device & 1;
    return 0;
}

int cudaPointerGetAttributes(int *attributes, const char *address) {
    CALL;
    region *found = find_region(address, 1);
    memset(attributes, 0, 88); /* as much as version 13 writes */
    attributes[0] = !found ? 0 : found->device < 0 ? 1 : 2;
    attributes[1] = !found ? -2 : found->device < 0 ? 0 : found->device;
    return 0;
}

int cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    DEVICE_CALL;
    REQUIRE(flags == 1, INVALID_VALUE);
    REQUIRE(*memory = add_region(size, -1), OUT_OF_MEMORY);
    fake_pinned_allocations++;
    fake_pinned_bytes += size;
    return 0;
}

int cudaStreamCreateWithFlags(stream **created, unsigned flags) {
    DEVICE_CALL;
    *created = new_stream(current_device);
    fake_streams++;
    fake_blocking_streams += flags != 1;
    return 0;
}

int cudaStreamIsCapturing(stream *queue, int *status) {
    DEVICE_CALL;
    REQUIRE(queue = find_stream(queue), BAD_HANDLE);
    *status = queue->capturing;
    return 0;
}

int cudaStreamQuery(stream *queue) {
    DEVICE_CALL;
    REQUIRE(queue = find_stream(queue), BAD_HANDLE);
    REQUIRE(!queue->first, BUSY);
    return 0;
}

int cudaStreamWaitEvent(stream *queue, event *awaited, unsigned flags) {
    DEVICE_CALL;
    REQUIRE(!flags && (queue = find_stream(queue)), BAD_HANDLE);
    enqueue(queue, (command){.kind = WAIT, .awaited = awaited->recorded}, 0);
    return 0;
}

int cudaEventCreateWithFlags(event **created, unsigned flags) {
    DEVICE_CALL;
    REQUIRE(flags == 2, INVALID_VALUE);
    *created = calloc(1, sizeof **created);
    (*created)->device = current_device;
    fake_events++;
    return 0;
}

int cudaEventRecord(event *marker, stream *queue) {
    DEVICE_CALL;
    REQUIRE(marker->device == current_device && (queue = find_stream(queue)), BAD_HANDLE);
    marker->recorded = (place){queue, queue->queued};
    return 0;
}

int cudaEventQuery(event *marker) {
    DEVICE_CALL;
    REQUIRE(marker->device == current_device, BAD_HANDLE);
    REQUIRE(reached(marker->recorded), BUSY);
    return 0;
}

/* One end must be pinned, or a real copy would not be asynchronous. */
int cudaMemcpyAsync(char *to, const char *from, size_t size, int direction, stream *queue) {
    DEVICE_CALL;
    REQUIRE(queue = find_stream(queue), BAD_HANDLE);
    region *target = find_region(to, size), *source = find_region(from, size);
    REQUIRE(target && source && (target->device < 0) != (source->device < 0), INVALID_VALUE);
    enum kind kind = target->device < 0 ? LOAD : STORE;
    REQUIRE(direction == 4 || direction == (kind == LOAD ? 2 : 1), INVALID_VALUE);
    ++*(kind == LOAD ? &fake_loads : &fake_stores);
    command copy = {.kind = kind, .to = bytes_at(to, size), .from = bytes_at(from, size)};
    copy.size = size;
    enqueue(queue, copy, COPY_DELAY_MICROSECONDS);
    return 0;
}

/* The rest is for fake_cuda.py. */

void *fake_allocate(size_t size, int device) { LOCKED; return add_region(size, device); }
void *fake_new_stream(int device) { LOCKED; return new_stream(device); }
void fake_capture(stream *queue, int capturing) { LOCKED; queue->capturing = capturing; }
void fake_allow(int kind, int64_t commands) { LOCKED; allowed[kind] = commands; }

void fake_read(void *to, char *from, size_t size) {
    LOCKED;
    memcpy(to, bytes_at(from, size), size);
}

void fake_fail(const char *call, int after, int code) {
    LOCKED;
    strncpy(failing_call, call, sizeof failing_call - 1);
    failing_after = after;
    failing_code = code;
}

/* Writes at once if `queue` is NULL. Returns the stream that the handle stands for. */
void *fake_produce(stream *queue, char *to, const void *from, size_t size, int64_t delay) {
    LOCKED;
    if (!queue) {
        memcpy(bytes_at(to, size), from, size);
        return NULL;
    }
    if ((uintptr_t)queue <= 2) queue = find_stream(queue);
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
