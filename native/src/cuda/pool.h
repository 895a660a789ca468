/* What mirrors reuse: pinned memory, streams and events. Any thread may call these functions,
 * with the device in question current. Results are 0 or a negated error code. */
#pragma once
#include "cuda/runtime.h"

/* A stream holds about a thousand commands, and adding to a full one blocks. */
enum { KF_MOST_COPIES = 256 };

/* A stream of ours with its events, used by one side of one mirror at a time. */
typedef struct kf_channel {
    int device;
    cuda_stream *stream;
    cuda_event *produced;                 /* recorded on the producer's stream */
    cuda_event *segments[KF_MOST_COPIES]; /* each created when first needed */
    struct kf_channel *next;
} kf_channel;

int kf_pinned_take(uint64_t size, char **memory);
void kf_pinned_give_back(char *memory);

/* Only a channel with an empty stream may be given back. */
int kf_channel_take(int device, kf_channel **channel);
void kf_channel_give_back(kf_channel *channel);
