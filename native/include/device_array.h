/* An array in GPU memory, and the point in its producer's stream after which it may be used. */
#pragma once
#include <stdint.h>

typedef struct {
    uint64_t address, size;
    int device;                /* -1: ask the runtime */
    struct kf_event *produced; /* set by kf_device_array_open */
} kf_device_array;

/* Marks the work now queued on `stream`, which may mean another stream on another thread. Needs
 * kf_cuda_load to have succeeded. Returns 0 or a negated error code, as do the others here. */
int kf_device_array_open(kf_device_array *array, uint64_t stream);
void kf_device_array_close(kf_device_array *array);

/* Passes known numbers from the device through a mirror and back. */
int kf_device_check_copies(int device, double seconds);

int kf_device_new_stream(int device, uint64_t *stream);

/* Which of the machine's GPUs it is, whatever CUDA_VISIBLE_DEVICES calls it. */
int kf_device_bus_id(int device, char *text, int text_size);
