/* The known sums, and the check of the host path. A check that is given up keeps its memory
 * and its stream for good, since copies and kernels may still be queued. */
#include "cuda/check.h"

#include <stdatomic.h>

#include "common/common.h"
#include "cuda/pool.h"
#include "mirror.h"
#include "reduce.h"

/* Kept, because freeing it would wait for the whole device. */
static void *_Atomic spare[KF_MAX_DEVICES];

/* Small enough that the sums of any number of ranks are exact. */
static float pattern(int index, int multiple) { return (float)((1 + index % 61) * multiple); }

static int has_pattern(const float *numbers, int multiple) {
    int is_right = 1;
    for (int i = 0; i < CHECK_COUNT; i++) is_right &= numbers[i] == pattern(i, multiple);
    return is_right;
}

int check_begin(sum_check *check, int device, cuda_stream *stream, int multiple) {
    char *pinned;
    void *on_device = atomic_exchange(&spare[device], NULL);
    int error = on_device ? 0 : CUDA(Malloc, &on_device, CHECK_BYTES);
    if (error || (error = kf_pinned_take(CHECK_BYTES, &pinned))) return error;
    *check = (sum_check){device, stream, on_device, (float *)(void *)pinned};
    for (int i = 0; i < CHECK_COUNT; i++) check->on_host[i] = pattern(i, multiple);
    return CUDA(MemcpyAsync, check->on_device, pinned, CHECK_BYTES, CUDA_COPY_INFER_DIRECTION,
                stream);
}

int check_collect(sum_check *check) {
    return CUDA(MemcpyAsync, check->on_host, check->on_device, CHECK_BYTES,
                CUDA_COPY_INFER_DIRECTION, check->stream);
}

int check_compare(sum_check *check, int multiple) {
    int error = CUDA(StreamQuery, check->stream);
    if (error) return error == -CUDA_NOT_READY ? 0 : error;
    int is_right = has_pattern(check->on_host, multiple);
    kf_pinned_give_back((char *)check->on_host);
    spare[check->device] = check->on_device;
    return is_right ? 1 : -KF_CUDA_WRONG_SUMS;
}

/* Takes a result that is 0 while there is more to wait for. */
static int or_pause(int result, uint64_t deadline) {
    if (result) return result;
    sleep_ns(50000);
    return now_ns() < deadline ? 0 : -KF_CUDA_CHECK_TIMED_OUT;
}

static int double_on_host(const kf_device_array *array, uint64_t deadline) {
    kf_mirror *mirror;
    int result = kf_mirror_open(&(kf_mirror_arrays){array, array, 1, 1, 1}, &mirror);
    if (result) return result;
    while (!(result = or_pause(kf_mirror_loaded(mirror, CHECK_BYTES), deadline))) {}
    /* Here too, since the same fault on the way back could undo one. */
    if (result > 0 && !has_pattern(kf_mirror_source(mirror), 1)) result = -KF_CUDA_WRONG_SUMS;
    if (result > 0) {
        kf_operand own = {kf_mirror_source(mirror), KF_FLOAT32};
        kf_reduce(kf_mirror_target(mirror), KF_FLOAT32, (kf_operand[]){own, own}, 2, CHECK_COUNT,
                  KF_SUM, 1);
        result = kf_mirror_store(mirror, CHECK_BYTES);
    }
    while (!result) result = or_pause(kf_mirror_settled(mirror), deadline);
    kf_mirror_close(mirror);
    return result < 0 ? result : 0;
}

static int check_copies(int device, uint64_t deadline) {
    kf_copy_stream *stream;
    sum_check check;
    int result = kf_stream_take(device, &stream);
    if (result || (result = check_begin(&check, device, stream->handle, 1))) return result;
    kf_device_array array = {(uintptr_t)check.on_device, CHECK_BYTES, device, NULL};
    result = kf_device_array_open(&array, (uintptr_t)stream->handle);
    if (!result) result = double_on_host(&array, deadline);
    kf_device_array_close(&array);
    if (!result) result = check_collect(&check);
    while (!result) result = or_pause(check_compare(&check, 2), deadline);
    if (result < 0) return result;
    kf_stream_give_back(stream);
    return 0;
}

int kf_device_check_copies(int device, double seconds) {
    cuda_scope scope;
    int error = kf_cuda_enter(device, &scope);
    if (!error) error = check_copies(device, now_ns() + (uint64_t)(seconds * 1e9));
    kf_cuda_leave(scope);
    return error;
}
