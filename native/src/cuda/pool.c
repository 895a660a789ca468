/* Freeing pinned memory waits for the whole device, so the pool never does. It stays small by
 * cutting requests out of the blocks it has, and by joining the pieces when they come back. */
#include "cuda/pool.h"

#include <pthread.h>
#include <stdlib.h>

enum { ALIGNMENT = 256, SMALLEST_BLOCK = 8 << 20 };

/* The pieces of a block follow each other in the list, in the order of their addresses. */
typedef struct piece {
    char *memory;
    uint64_t size;
    int starts_block;
    int taken;
    struct piece *next;
} piece;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static piece *pieces;
static kf_copy_stream *idle_streams[KF_MAX_DEVICES];
static kf_event *idle_events[KF_MAX_DEVICES];
static uint64_t pinned_bytes;
static _Atomic uint64_t pinned_limit = UINT64_MAX;

void kf_cuda_limit_pinned(uint64_t bytes) { pinned_limit = bytes; }

static uint64_t round_up(uint64_t size, uint64_t step) { return (size + step - 1) / step * step; }

/* Four sizes per doubling, so that slowly growing arrays do not each leave a block behind. */
static uint64_t block_size(uint64_t size) {
    if (size <= SMALLEST_BLOCK) return SMALLEST_BLOCK;
    return round_up(size, (uint64_t)1 << (63 - __builtin_clzll(size) - 2));
}

/* Pinning is slow, so this lets go of the lock meanwhile. */
static int add_block(uint64_t size, piece **added) {
    uint64_t limit = pinned_limit, room = limit > pinned_bytes ? limit - pinned_bytes : 0;
    if (size > room) return -KF_CUDA_PINNED_LIMIT;
    piece *block = malloc(sizeof *block);
    if (!block) return -CUDA_OUT_OF_MEMORY;
    size = block_size(size) < room ? block_size(size) : room;

    void *memory;
    pinned_bytes += size;
    pthread_mutex_unlock(&lock);
    int error = CUDA(HostAlloc, &memory, size, CUDA_HOST_ALLOC_PORTABLE);
    pthread_mutex_lock(&lock);
    if (error) {
        pinned_bytes -= size;
        free(block);
        return error;
    }
    *block = (piece){.memory = memory, .size = size, .starts_block = 1, .next = pieces};
    *added = pieces = block;
    return 0;
}

int kf_pinned_take(uint64_t size, char **memory) {
    if (size > INT64_MAX) return -KF_CUDA_PINNED_LIMIT;
    size = round_up(size, ALIGNMENT);
    pthread_mutex_lock(&lock);
    piece *best = NULL;
    for (piece *each = pieces; each; each = each->next)
        if (!each->taken && each->size >= size && (!best || each->size < best->size)) best = each;
    int error = best ? 0 : add_block(size, &best);
    if (!error) {
        piece *rest = best->size > size ? malloc(sizeof *rest) : NULL;
        if (rest) {
            *rest = (piece){.memory = best->memory + size, .size = best->size - size};
            rest->next = best->next;
            best->next = rest;
            best->size = size;
        }
        best->taken = 1;
        *memory = best->memory;
    }
    pthread_mutex_unlock(&lock);
    return error;
}

static void join_with_next(piece *first) {
    piece *second = first->next;
    if (!second || second->starts_block || first->taken || second->taken) return;
    first->size += second->size;
    first->next = second->next;
    free(second);
}

void kf_pinned_give_back(char *memory) {
    pthread_mutex_lock(&lock);
    piece *before = NULL, *returned = pieces;
    for (; returned->memory != memory; returned = returned->next) before = returned;
    returned->taken = 0;
    join_with_next(returned);
    if (before) join_with_next(before);
    pthread_mutex_unlock(&lock);
}

int kf_stream_take(int device, kf_copy_stream **stream) {
    pthread_mutex_lock(&lock);
    if ((*stream = idle_streams[device])) idle_streams[device] = (*stream)->next;
    pthread_mutex_unlock(&lock);
    if (*stream) return 0;

    kf_copy_stream *created = calloc(1, sizeof *created);
    if (!created) return -CUDA_OUT_OF_MEMORY;
    created->device = device;
    int error = CUDA(StreamCreateWithFlags, &created->handle, CUDA_STREAM_NON_BLOCKING);
    if (error) free(created);
    else *stream = created;
    return error;
}

void kf_stream_give_back(kf_copy_stream *stream) {
    pthread_mutex_lock(&lock);
    stream->next = idle_streams[stream->device];
    idle_streams[stream->device] = stream;
    pthread_mutex_unlock(&lock);
}

int kf_event_take(int device, kf_event **event) {
    pthread_mutex_lock(&lock);
    if ((*event = idle_events[device])) idle_events[device] = (*event)->next;
    pthread_mutex_unlock(&lock);
    if (!*event && (*event = calloc(1, sizeof **event))) (*event)->device = device;
    return *event ? 0 : -CUDA_OUT_OF_MEMORY;
}

void kf_event_give_back(kf_event *event) {
    pthread_mutex_lock(&lock);
    event->next = idle_events[event->device];
    idle_events[event->device] = event;
    pthread_mutex_unlock(&lock);
}
