/* Pools of pinned memory, streams and events that are never freed. Any thread may call these
 * functions, with the device in question current. Results are 0 or a negated error code. */
#pragma once
#include "cuda/runtime.h"

/* A stream holds about a thousand commands, and adding to a full one blocks. */
enum { KF_MAX_COPIES = 256 };

/* A stream of ours with its events, used by one mirrored array or communicator at a time. */
typedef struct kf_copy_stream {
    int device;
    cuda_stream *handle;
    cuda_event *segments[KF_MAX_COPIES]; /* each created when first needed */
    struct kf_copy_stream *next;
} kf_copy_stream;

typedef struct kf_event {
    int device;
    cuda_event *handle; /* created when first needed */
    struct kf_event *next;
} kf_event;

/* One may be given back while streams wait for it: they wait for what it marked at the time. */
int kf_event_take(int device, kf_event **event);
void kf_event_give_back(kf_event *event);

int kf_pinned_take(uint64_t size, char **memory);
void kf_pinned_give_back(char *memory);

/* Only an empty stream may be given back. */
int kf_stream_take(int device, kf_copy_stream **stream);
void kf_stream_give_back(kf_copy_stream *stream);
