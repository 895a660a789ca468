/* A communicator's state, and what the engine's driver may do with it. */
#pragma once
#include "common/control.h"
#include "communicator.h"
#include "cuda/nccl_api.h"
#include "cuda/pool.h"

/* Launches that may be unfinished at once. Each has one of the stream's events. */
enum { LAUNCH_WINDOW = KF_MAX_COPIES };

/* A copy, since a call that is stopped may be freed while its launch goes on. */
typedef struct {
    kf_nccl_program program;
    char *input, *output;
    cuda_event *produced[2];
} nccl_launch;

struct kf_communicator {
    kf_communicator_setup setup; /* constant */

    pthread_mutex_t lock; /* guards the next group. Only a control's lock is taken inside it */
    pthread_cond_t changed;
    kf_communicator_status status;
    engine_control *control; /* or NULL */
    uint64_t launched;       /* those that are on the stream */
    int has_id, is_checked, may_abort, is_closing, is_freed;
    nccl_id id;
    char failure[400];

    /* The driver writes these before it counts a launch, and the thread reads them after. */
    nccl_launch next;
    kf_nccl_step *steps;
    uint64_t timeouts_ns[LAUNCH_WINDOW];

    /* The thread's. Others may read the event of a launch that is on the stream. */
    nccl_comm *comm;
    kf_copy_stream *stream;
};

/* communicator.c */
void communicator_start(kf_communicator *n, engine_control *control);
/* Afterwards `control` is never touched again. */
void communicator_detach(kf_communicator *n);
/* Sets the first failure. Returns 0. */
int communicator_fail(kf_communicator *n, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Whether the check has passed. Copies the id to `id` once rank 0 has made it, and else zeros. */
int communicator_is_checked(kf_communicator *n, nccl_id *id);
void communicator_set_id(kf_communicator *n, const nccl_id *id);
void communicator_set_verdict(kf_communicator *n, int verdict, int rank);
/* Hands a call to the thread, and sets its `launch`. Returns 0 if it must wait. */
int communicator_post(kf_communicator *n, kf_gpu_call *call, uint64_t order);
int communicator_has_launched(kf_communicator *n);

/* nccl_thread.c: connects, checks, launches, watches and ends the communicator. */
void run_nccl(kf_communicator *n);

/* Called with the lock held, after any change that the thread or the driver may wait for. */
static inline void notify_and_unlock(kf_communicator *n) {
    if (n->control) control_wake(n->control);
    pthread_cond_signal(&n->changed);
    pthread_mutex_unlock(&n->lock);
}
