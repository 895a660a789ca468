#include "device_array.h"

#include "cuda/pool.h"

static int find_device(kf_device_array *array) {
    cuda_pointer_attributes attributes;
    int error = CUDA(PointerGetAttributes, &attributes, (void *)(uintptr_t)array->address);
    if (error) return error;
    array->device = attributes.device;
    return attributes.type == CUDA_MEMORY_UNREGISTERED ? -KF_CUDA_NOT_DEVICE_MEMORY : 0;
}

static int mark_producer(kf_device_array *array, cuda_stream *producer) {
    int capturing, error = CUDA(StreamIsCapturing, producer, &capturing);
    if (!error && capturing) error = -KF_CUDA_CAPTURING;
    if (!error) error = kf_event_take(array->device, &array->produced);
    return error ? error : kf_cuda_record(&array->produced->handle, producer);
}

int kf_device_array_open(kf_device_array *array, uint64_t stream) {
    int error = kf_cuda_usable();
    if (!error && array->device < 0) error = find_device(array);
    if (error) return error;
    cuda_scope scope;
    error = kf_cuda_enter(array->device, &scope);
    if (!error) error = mark_producer(array, kf_cuda_stream(stream));
    kf_cuda_leave(scope);
    return error;
}

void kf_device_array_close(kf_device_array *array) {
    if (array->produced && kf_cuda_usable() == 0) kf_event_give_back(array->produced);
    array->produced = NULL;
}

int kf_device_new_stream(int device, uint64_t *stream) {
    cuda_scope scope;
    cuda_stream *created = NULL;
    int error = kf_cuda_enter(device, &scope);
    if (!error) error = CUDA(StreamCreateWithFlags, &created, CUDA_STREAM_NON_BLOCKING);
    kf_cuda_leave(scope);
    *stream = (uintptr_t)created;
    return error;
}

int kf_device_bus_id(int device, char *text, int text_size) {
    return CUDA(DeviceGetPCIBusId, text, text_size, device);
}
