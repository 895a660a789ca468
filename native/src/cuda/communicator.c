/* What other threads do with a communicator. Only its own thread ever calls NCCL. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/threads.h"
#include "cuda/communicator_state.h"

kf_communicator *kf_communicator_new(const kf_communicator_setup *setup) {
    kf_communicator *n = calloc(1, sizeof *n + 2 * (size_t)setup->size * sizeof *n->steps);
    if (!n) return NULL;
    n->setup = *setup;
    n->steps = (kf_nccl_step *)(n + 1);
    pthread_mutex_init(&n->lock, NULL);
    init_monotonic_condition(&n->changed);
    return n;
}

kf_communicator_status kf_communicator_look(kf_communicator *n) {
    pthread_mutex_lock(&n->lock);
    kf_communicator_status status = n->status;
    pthread_mutex_unlock(&n->lock);
    return status;
}

/* Called with the lock held. The last of the owner and the thread frees it. */
static void unlock_or_free(kf_communicator *n) {
    int is_unused = n->is_freed && !n->status.is_running;
    notify_and_unlock(n);
    if (is_unused) free(n);
}

static void *run_thread(void *argument) {
    kf_communicator *n = argument;
    pthread_detach(pthread_self());
    pthread_setname_np(pthread_self(), "kungfu-nccl");
    ask_for_short_time_slices();
    run_nccl(n);
    pthread_mutex_lock(&n->lock);
    n->status.is_running = 0;
    unlock_or_free(n);
    return NULL;
}

void communicator_start(kf_communicator *n, engine_control *control) {
    pthread_t thread;
    pthread_mutex_lock(&n->lock);
    n->control = control;
    int error = start_thread(&thread, run_thread, n);
    n->status.is_running = !error;
    pthread_mutex_unlock(&n->lock);
    if (error) communicator_fail(n, "its thread cannot start: %s", strerror(error));
}

void communicator_detach(kf_communicator *n) {
    pthread_mutex_lock(&n->lock);
    n->control = NULL;
    pthread_mutex_unlock(&n->lock);
}

int communicator_fail(kf_communicator *n, const char *format, ...) {
    pthread_mutex_lock(&n->lock);
    if (!n->status.failure) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(n->failure, sizeof n->failure, format, arguments);
        va_end(arguments);
        n->status.failure = n->failure;
        if (n->control && n->status.verdict == KF_PROVEN && *n->failure)
            report_fault(n->control, KF_NCCL_FAULT, -1, 0);
    }
    notify_and_unlock(n);
    return 0;
}

void kf_communicator_abort(kf_communicator *n) {
    communicator_fail(n, "%s", "");
    pthread_mutex_lock(&n->lock);
    n->may_abort = 1;
    notify_and_unlock(n);
}

void kf_communicator_close(kf_communicator *n) {
    kf_communicator_status status = kf_communicator_look(n);
    if (status.verdict != KF_PROVEN || status.finished < status.launches) kf_communicator_abort(n);
    pthread_mutex_lock(&n->lock);
    n->is_closing = 1;
    notify_and_unlock(n);
}

void kf_communicator_free(kf_communicator *n) {
    if (kf_cuda_usable() != 0) return; /* In a forked child, it is the parent's. */
    kf_communicator_close(n);
    pthread_mutex_lock(&n->lock);
    n->is_freed = 1;
    unlock_or_free(n);
}

int communicator_is_checked(kf_communicator *n, nccl_id *id) {
    pthread_mutex_lock(&n->lock);
    int is_checked = n->is_checked;
    *id = n->id;
    pthread_mutex_unlock(&n->lock);
    return is_checked;
}

void communicator_set_id(kf_communicator *n, const nccl_id *id) {
    pthread_mutex_lock(&n->lock);
    if (!n->has_id) n->id = *id;
    n->has_id = 1;
    notify_and_unlock(n);
}

void communicator_set_verdict(kf_communicator *n, int verdict, int rank) {
    pthread_mutex_lock(&n->lock);
    n->status.verdict = verdict;
    n->status.rank = rank;
    /* It may have failed since this rank's vote. */
    if (verdict == KF_PROVEN && n->status.failure) report_fault(n->control, KF_NCCL_FAULT, -1, 0);
    pthread_mutex_unlock(&n->lock);
    if (verdict != KF_PROVEN) kf_communicator_abort(n);
}

static char *address_of(const kf_device_array *array) {
    return array ? (char *)(uintptr_t)array->address : NULL;
}

static cuda_event *event_of(const kf_device_array *array) {
    return array ? array->produced->handle : NULL;
}

int communicator_post(kf_communicator *n, kf_gpu_call *call, uint64_t order) {
    const kf_device_array *source = call->arrays.source, *target = call->arrays.target;
    pthread_mutex_lock(&n->lock);
    if (n->status.failure || n->status.launches - n->status.finished == LAUNCH_WINDOW) {
        pthread_mutex_unlock(&n->lock);
        return 0;
    }
    n->next = (nccl_launch){*call->program, address_of(source), address_of(target),
                            {event_of(source), source == target ? NULL : event_of(target)}};
    for (int i = 0; i < call->program->step_count; i++) n->steps[i] = call->program->steps[i];
    n->next.program.steps = n->steps;
    call->launch = ++n->status.launches;
    n->status.newest_order = order;
    n->timeouts_ns[call->launch % LAUNCH_WINDOW] =
        call->timeout < 1e9 ? (uint64_t)(call->timeout * 1e9) : UINT64_MAX / 2;
    notify_and_unlock(n);
    return 1;
}

int communicator_has_launched(kf_communicator *n) {
    pthread_mutex_lock(&n->lock);
    int has_launched = n->launched == n->status.launches && !n->status.failure;
    pthread_mutex_unlock(&n->lock);
    return has_launched;
}

int kf_communicator_order(kf_communicator *n, uint64_t launch, uint64_t stream) {
    int error = kf_cuda_usable();
    if (error) return error;
    pthread_mutex_lock(&n->lock);
    int is_over = launch <= n->status.finished || !n->status.is_running;
    int is_queued = launch <= n->launched;
    pthread_mutex_unlock(&n->lock);
    if (is_over || !is_queued) return !is_over;
    /* If the event has passed to a later launch meanwhile, the stream only waits longer. */
    cuda_event *end = n->stream->segments[launch % LAUNCH_WINDOW];
    cuda_scope scope;
    error = kf_cuda_enter(n->setup.device, &scope);
    if (!error) error = CUDA(StreamWaitEvent, kf_cuda_stream(stream), end, 0);
    kf_cuda_leave(scope);
    return error;
}
