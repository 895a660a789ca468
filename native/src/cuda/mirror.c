/* Copies between GPU arrays and pinned memory. The rules:
 *   - Loads and stores have a stream each, so a store never queues behind loads.
 *   - Loads are queued at once, behind an event on the producer's stream.
 *   - A store is queued only when it can run. An abandoned call therefore leaves no write that
 *     could land much later, in memory that has found another owner.
 *   - Host memory goes back to the pool only when both streams are known to be empty.
 *   - After an error, a mirror gives that error for good. */
#include "mirror.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "cuda/pool.h"

enum { SEGMENT_BYTES = 1 << 20 };

/* Started stores only wait for the bus, which moves gigabytes in this time. */
enum { CLOSE_WAIT_MILLISECONDS = 500 };

typedef struct {
    char *device_memory;
    char *host_memory;
    uint64_t rows;
    uint64_t row_bytes;
    uint64_t segment_bytes; /* of each row */
    kf_channel *channel;    /* NULL if the array is absent or empty */
    int busy;               /* the channel's stream may hold commands */
} side;

struct kf_mirror {
    side source, target;
    uint64_t loaded;   /* bytes of each source row known to have arrived */
    uint64_t stored;   /* bytes of each target row whose copies have started */
    uint64_t storable; /* bytes of each target row that are final */
    int target_in_use; /* by its producer */
    int error;
    kf_mirror *next;
};

/* The host memory of empty arrays, which may have no device to allocate through. */
static _Alignas(16) char nothing[1];

/* Closed, but with copies in flight. */
static kf_mirror *draining;
static pthread_mutex_t draining_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t size_of(const side *array) { return array->rows * array->row_bytes; }

/* 1 if the event, or else the whole stream, has completed, 0 if not, or an error. */
static int has_completed(kf_channel *channel, cuda_event *event) {
    int previous, error = kf_cuda_enter(channel->device, &previous);
    if (!error) error = event ? CUDA(EventQuery, event) : CUDA(StreamQuery, channel->stream);
    kf_cuda_leave(previous);
    return error == -CUDA_NOT_READY ? 0 : error ? error : 1;
}

static int is_idle(side *array) {
    int idle = array->busy ? has_completed(array->channel, NULL) : 1;
    if (idle == 1) array->busy = 0;
    return idle;
}

static int record(cuda_event **event, cuda_stream *stream) {
    if (!*event) {
        cuda_event *created;
        int error = CUDA(EventCreateWithFlags, &created, CUDA_EVENT_NO_TIMING);
        if (error) return error;
        *event = created;
    }
    return CUDA(EventRecord, *event, stream);
}

/* Queues the copy of bytes `begin` to `end` of every row. */
static int copy_columns(side *array, char *to, const char *from, uint64_t begin, uint64_t end) {
    int whole = end - begin == array->row_bytes, error = 0;
    array->busy = 1;
    for (uint64_t row = 0; row < (whole ? 1 : array->rows) && !error; row++) {
        uint64_t offset = row * array->row_bytes + begin;
        error = CUDA(MemcpyAsync, to + offset, from + offset, whole ? size_of(array) : end - begin,
                     CUDA_COPY_INFER_DIRECTION, array->channel->stream);
    }
    return error;
}

static int start_loads(side *source, int has_producer) {
    kf_channel *channel = source->channel;
    source->busy = 1;
    int error = has_producer ? CUDA(StreamWaitEvent, channel->stream, channel->produced, 0) : 0;
    for (uint64_t begin = 0; begin < source->row_bytes && !error; begin += source->segment_bytes) {
        uint64_t end = smaller(begin + source->segment_bytes, source->row_bytes);
        error = copy_columns(source, source->host_memory, source->device_memory, begin, end);
        if (!error)
            error = record(&channel->segments[begin / source->segment_bytes], channel->stream);
    }
    return error;
}

static int mark_producer(kf_channel *channel, uint64_t handle) {
    /* 0 means the legacy stream or the per-thread one, depending on how the caller was built. */
    cuda_stream *stream = (cuda_stream *)(uintptr_t)(handle ? handle : 1);
    int capturing, error = CUDA(StreamIsCapturing, stream, &capturing);
    if (error) return error;
    return capturing ? -KF_CUDA_CAPTURING : record(&channel->produced, stream);
}

static int find_device(const kf_device_array *given, int *device) {
    *device = given->device;
    if (*device >= 0) return 0;
    cuda_pointer_attributes attributes;
    int error = CUDA(PointerGetAttributes, &attributes, (void *)(uintptr_t)given->address);
    if (error) return error;
    *device = attributes.device;
    return attributes.type == CUDA_MEMORY_UNREGISTERED ? -KF_CUDA_NOT_DEVICE_MEMORY : 0;
}

static int open_side(side *array, const kf_device_array *given, int is_source) {
    if (given->size == 0) {
        array->host_memory = nothing;
        return 0;
    }
    array->device_memory = (char *)(uintptr_t)given->address;
    array->rows = given->rows;
    array->row_bytes = given->size / given->rows;
    uint64_t most_segments = given->rows < KF_MOST_COPIES ? KF_MOST_COPIES / given->rows : 1;
    array->segment_bytes = (array->row_bytes / most_segments / SEGMENT_BYTES + 1) * SEGMENT_BYTES;

    int device, previous, error = find_device(given, &device);
    if (error) return error;
    error = kf_cuda_enter(device, &previous);
    if (!error && !array->host_memory) error = kf_pinned_take(given->size, &array->host_memory);
    if (!error) error = kf_channel_take(device, &array->channel);
    if (!error && given->has_stream) error = mark_producer(array->channel, given->stream);
    if (!error && is_source) error = start_loads(array, given->has_stream);
    kf_cuda_leave(previous);
    return error;
}

static void give_back(side *array) {
    if (array->host_memory && array->host_memory != nothing)
        kf_pinned_give_back(array->host_memory);
    if (array->channel) kf_channel_give_back(array->channel);
}

/* Frees the mirror if its copies have ended, or else leaves that for later. */
static void release(kf_mirror *mirror) {
    side *source = &mirror->source, *target = &mirror->target;
    if (is_idle(source) != 1 || is_idle(target) != 1) {
        pthread_mutex_lock(&draining_lock);
        mirror->next = draining;
        draining = mirror;
        pthread_mutex_unlock(&draining_lock);
        return;
    }
    if (target->host_memory == source->host_memory) target->host_memory = NULL;
    /* The source's channel has the most events, and the last one back is the first one out. */
    give_back(target);
    give_back(source);
    free(mirror);
}

static void release_drained(void) {
    pthread_mutex_lock(&draining_lock);
    kf_mirror *closed = draining;
    draining = NULL;
    pthread_mutex_unlock(&draining_lock);
    for (kf_mirror *next; closed; closed = next) {
        next = closed->next;
        release(closed);
    }
}

int kf_mirror_open(const kf_device_array *source, const kf_device_array *target,
                   kf_mirror **opened) {
    int error = kf_cuda_usable();
    if (error) return error;
    release_drained();
    kf_mirror *mirror = calloc(1, sizeof *mirror);
    if (!mirror) return -CUDA_OUT_OF_MEMORY;

    if (source) error = open_side(&mirror->source, source, 1);
    if (target && !error) {
        if (source && source->address == target->address && source->size == target->size)
            mirror->target.host_memory = mirror->source.host_memory;
        mirror->target_in_use = target->has_stream;
        error = open_side(&mirror->target, target, 0);
    }
    if (error)
        release(mirror);
    else
        *opened = mirror;
    return error;
}

void *kf_mirror_source(kf_mirror *mirror) { return mirror->source.host_memory; }
void *kf_mirror_target(kf_mirror *mirror) { return mirror->target.host_memory; }

static int earlier_error(kf_mirror *mirror) {
    return mirror->error ? mirror->error : kf_cuda_usable();
}

static int remember(kf_mirror *mirror, int result) {
    if (result < 0) mirror->error = result;
    return result;
}

int kf_mirror_loaded(kf_mirror *mirror, uint64_t row_bytes) {
    int error = earlier_error(mirror);
    if (error) return error;
    side *source = &mirror->source;
    row_bytes = smaller(row_bytes, source->row_bytes);
    if (row_bytes <= mirror->loaded) return 1;
    uint64_t segment = (row_bytes - 1) / source->segment_bytes;
    int result = has_completed(source->channel, source->channel->segments[segment]);
    if (result == 1) {
        mirror->loaded = smaller((segment + 1) * source->segment_bytes, source->row_bytes);
        source->busy = mirror->loaded < source->row_bytes;
    }
    return remember(mirror, result);
}

/* How much of the source must have been read before the pending stores may overwrite it. */
static uint64_t loads_before_stores(const kf_mirror *mirror) {
    const side *source = &mirror->source, *target = &mirror->target;
    uintptr_t from = (uintptr_t)source->device_memory, to = (uintptr_t)target->device_memory;
    if (from + size_of(source) <= to || to + size_of(target) <= from) return 0;
    int same_columns = from == to && source->row_bytes == target->row_bytes;
    return same_columns ? mirror->storable : UINT64_MAX;
}

/* 1 if all that is storable has been started, 0 if it has to wait, or an error. */
static int start_stores(kf_mirror *mirror) {
    side *target = &mirror->target;
    if (mirror->stored == mirror->storable) return 1;
    if (mirror->target_in_use) {
        int produced = has_completed(target->channel, target->channel->produced);
        if (produced != 1) return produced;
        mirror->target_in_use = 0;
    }
    int loaded = kf_mirror_loaded(mirror, loads_before_stores(mirror));
    if (loaded != 1) return loaded;

    int previous, error = kf_cuda_enter(target->channel->device, &previous);
    if (!error)
        error = copy_columns(target, target->device_memory, target->host_memory, mirror->stored,
                             mirror->storable);
    kf_cuda_leave(previous);
    mirror->stored = mirror->storable;
    return error ? error : 1;
}

int kf_mirror_store(kf_mirror *mirror, uint64_t row_bytes) {
    int error = earlier_error(mirror);
    if (error) return error;
    side *target = &mirror->target;
    row_bytes = smaller(row_bytes, target->row_bytes);
    if (row_bytes > mirror->storable) mirror->storable = row_bytes;
    if (mirror->storable < smaller(mirror->stored + target->segment_bytes, target->row_bytes))
        return 0;
    int result = remember(mirror, start_stores(mirror));
    return result < 0 ? result : 0;
}

int kf_mirror_settled(kf_mirror *mirror) {
    int error = earlier_error(mirror);
    if (error) return error;
    int result = start_stores(mirror);
    if (result == 1) result = is_idle(&mirror->target);
    if (result == 1) result = is_idle(&mirror->source);
    return remember(mirror, result);
}

static int64_t milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void kf_mirror_close(kf_mirror *mirror) {
    if (kf_cuda_usable() != 0) return; /* In a forked child, all of it is the parent's. */
    int64_t deadline = milliseconds() + CLOSE_WAIT_MILLISECONDS;
    while (is_idle(&mirror->target) == 0 && milliseconds() < deadline)
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
    release(mirror);
}
