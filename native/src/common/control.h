/* Wakes and stops the thread that drives an engine, and keeps the engine's first fault. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "common/common.h"
#include "engine.h"

/* Any thread may use it. No other lock is taken while `lock` is held. */
typedef struct {
    _Atomic int must_wake;       /* set by anyone, and cleared by the driver once it has looked */
    _Atomic int is_sleeping;     /* written by the driver */
    _Atomic uint64_t stop_after; /* a number of finished calls, lowered under `lock` */

    pthread_mutex_t lock;   /* guards all below */
    int doorbell, notifier; /* as in kf_setup, or -1 once closed */
    kf_fault fault;
} engine_control;

/* Makes the driver look at its inbox, its lanes and `stop_after` before it sleeps again. */
void control_wake(engine_control *control);
/* Afterwards no thread writes to the descriptors, so their owner may close them. */
void control_close(engine_control *control);

/* Both return BLOCKED. `peer` is -1 if no rank is known to be the cause. */
outcome report_fault(engine_control *control, int kind, int peer, int code);
outcome report_garbled(engine_control *control, int peer);
