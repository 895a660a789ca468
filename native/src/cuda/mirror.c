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

#include "common/common.h"
#include "cuda/pool.h"

enum { SEGMENT_BYTES = 1 << 20 };

/* Started stores only wait for the bus, which moves gigabytes in this time. */
enum { CLOSE_WAIT_NS = 500000000 };

typedef struct {
    char *device_memory;
    char *host_memory;
    uint64_t rows;
    uint64_t row_bytes;
    uint64_t segment_bytes; /* of each row */
    kf_copy_stream *stream; /* NULL if the array is absent */
    int busy;               /* the stream may hold commands */
} mirrored_array;

struct kf_mirror {
    mirrored_array source, target;
    uint64_t loaded;   /* bytes of each source row known to have arrived */
    uint64_t stored;   /* bytes of each target row whose copies have started */
    uint64_t storable; /* bytes of each target row that are final */
    cuda_event *target_produced; /* NULL once it is known to be */
    int error;
    kf_mirror *next;
};

/* Closed, but with copies in flight. */
static kf_mirror *draining;
static pthread_mutex_t draining_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t size_of(const mirrored_array *array) { return array->rows * array->row_bytes; }

/* 1 if the event, or else the whole stream, has completed, 0 if not, or an error. */
static int has_completed(kf_copy_stream *stream, cuda_event *event) {
    cuda_scope previous;
    int error = kf_cuda_enter(stream->device, &previous);
    if (!error) error = event ? CUDA(EventQuery, event) : CUDA(StreamQuery, stream->handle);
    kf_cuda_leave(previous);
    return error == -CUDA_NOT_READY ? 0 : error ? error : 1;
}

static int is_idle(mirrored_array *array) {
    int idle = array->busy ? has_completed(array->stream, NULL) : 1;
    if (idle == 1) array->busy = 0;
    return idle;
}

/* Queues the copy of bytes `begin` to `end` of every row. */
static int copy_columns(mirrored_array *array, char *to, const char *from, uint64_t begin,
                        uint64_t end) {
    int whole = end - begin == array->row_bytes, error = 0;
    array->busy = 1;
    for (uint64_t row = 0; row < (whole ? 1 : array->rows) && !error; row++) {
        uint64_t offset = row * array->row_bytes + begin;
        error = CUDA(MemcpyAsync, to + offset, from + offset, whole ? size_of(array) : end - begin,
                     CUDA_COPY_INFER_DIRECTION, array->stream->handle);
    }
    return error;
}

static int start_loads(mirrored_array *source, cuda_event *produced) {
    kf_copy_stream *stream = source->stream;
    source->busy = 1;
    int error = CUDA(StreamWaitEvent, stream->handle, produced, 0);
    for (uint64_t begin = 0; begin < source->row_bytes && !error; begin += source->segment_bytes) {
        uint64_t end = smaller(begin + source->segment_bytes, source->row_bytes);
        error = copy_columns(source, source->host_memory, source->device_memory, begin, end);
        cuda_event **loaded = &stream->segments[begin / source->segment_bytes];
        if (!error) error = kf_cuda_record(loaded, stream->handle);
    }
    return error;
}

static int open_array(mirrored_array *array, const kf_device_array *given, uint64_t rows,
                      int is_source) {
    array->device_memory = (char *)(uintptr_t)given->address;
    array->rows = rows;
    array->row_bytes = given->size / rows;
    uint64_t max_segments = rows < KF_MAX_COPIES ? KF_MAX_COPIES / rows : 1;
    array->segment_bytes = (array->row_bytes / max_segments / SEGMENT_BYTES + 1) * SEGMENT_BYTES;

    cuda_scope previous;
    int error = kf_cuda_enter(given->device, &previous);
    if (!error && !array->host_memory) error = kf_pinned_take(given->size, &array->host_memory);
    if (!error) error = kf_stream_take(given->device, &array->stream);
    if (!error && is_source) error = start_loads(array, given->produced->handle);
    kf_cuda_leave(previous);
    return error;
}

static void give_back(mirrored_array *array) {
    if (array->host_memory) kf_pinned_give_back(array->host_memory);
    if (array->stream) kf_stream_give_back(array->stream);
}

/* Frees the mirror if its copies have ended, or else leaves that for later. */
static void release(kf_mirror *mirror) {
    mirrored_array *source = &mirror->source, *target = &mirror->target;
    if (is_idle(source) != 1 || is_idle(target) != 1) {
        pthread_mutex_lock(&draining_lock);
        mirror->next = draining;
        draining = mirror;
        pthread_mutex_unlock(&draining_lock);
        return;
    }
    if (target->host_memory == source->host_memory) target->host_memory = NULL;
    /* The source's stream has the most events, and the last one back is the first one out. */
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

int kf_mirror_open(const kf_mirror_arrays *arrays, kf_mirror **opened) {
    const kf_device_array *source = arrays->source, *target = arrays->target;
    int error = kf_cuda_usable();
    if (error) return error;
    release_drained();
    kf_mirror *mirror = calloc(1, sizeof *mirror);
    if (!mirror) return -CUDA_OUT_OF_MEMORY;

    if (source) error = open_array(&mirror->source, source, arrays->source_rows, 1);
    if (target && !error) {
        int is_same = source && source->address == target->address && source->size == target->size;
        if (is_same && arrays->may_share) mirror->target.host_memory = mirror->source.host_memory;
        mirror->target_produced = target->produced->handle;
        error = open_array(&mirror->target, target, arrays->target_rows, 0);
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

static int keep_error(kf_mirror *mirror, int result) {
    if (result < 0) mirror->error = result;
    return result;
}

int kf_mirror_loaded(kf_mirror *mirror, uint64_t row_bytes) {
    int error = earlier_error(mirror);
    if (error) return error;
    mirrored_array *source = &mirror->source;
    row_bytes = smaller(row_bytes, source->row_bytes);
    if (row_bytes <= mirror->loaded) return 1;
    uint64_t segment = (row_bytes - 1) / source->segment_bytes;
    int result = has_completed(source->stream, source->stream->segments[segment]);
    if (result == 1) {
        mirror->loaded = smaller((segment + 1) * source->segment_bytes, source->row_bytes);
        source->busy = mirror->loaded < source->row_bytes;
    }
    return keep_error(mirror, result);
}

/* How much of the source must have been read before the pending stores may overwrite it. */
static uint64_t loads_before_stores(const kf_mirror *mirror) {
    const mirrored_array *source = &mirror->source, *target = &mirror->target;
    uintptr_t from = (uintptr_t)source->device_memory, to = (uintptr_t)target->device_memory;
    if (from + size_of(source) <= to || to + size_of(target) <= from) return 0;
    int same_columns = from == to && source->row_bytes == target->row_bytes;
    return same_columns ? mirror->storable : UINT64_MAX;
}

/* 1 if all that is storable has been started, 0 if it has to wait, or an error. */
static int start_stores(kf_mirror *mirror) {
    mirrored_array *target = &mirror->target;
    if (mirror->stored == mirror->storable) return 1;
    if (mirror->target_produced) {
        int produced = has_completed(target->stream, mirror->target_produced);
        if (produced != 1) return produced;
        mirror->target_produced = NULL;
    }
    int loaded = kf_mirror_loaded(mirror, loads_before_stores(mirror));
    if (loaded != 1) return loaded;

    cuda_scope previous;
    int error = kf_cuda_enter(target->stream->device, &previous);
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
    mirrored_array *target = &mirror->target;
    row_bytes = smaller(row_bytes, target->row_bytes);
    if (row_bytes > mirror->storable) mirror->storable = row_bytes;
    if (mirror->storable < smaller(mirror->stored + target->segment_bytes, target->row_bytes))
        return 0;
    int result = keep_error(mirror, start_stores(mirror));
    return result < 0 ? result : 0;
}

int kf_mirror_settled(kf_mirror *mirror) {
    int error = earlier_error(mirror);
    if (error) return error;
    int result = start_stores(mirror);
    if (result == 1) result = is_idle(&mirror->target);
    if (result == 1) result = is_idle(&mirror->source);
    return keep_error(mirror, result);
}

void kf_mirror_close(kf_mirror *mirror) {
    if (kf_cuda_usable() != 0) return; /* In a forked child, all of it is the parent's. */
    uint64_t deadline = now_ns() + CLOSE_WAIT_NS;
    while (is_idle(&mirror->target) == 0 && now_ns() < deadline) sleep_ns(100000);
    release(mirror);
}
