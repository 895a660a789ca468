#include "common/control.h"

void control_wake(engine_control *control) {
    /* Sequentially consistent, like the sleeper's side: one of the two sees the other's store. */
    atomic_store(&control->must_wake, 1);
    if (!atomic_load(&control->is_sleeping)) return;
    pthread_mutex_lock(&control->lock);
    signal_eventfd(control->doorbell);
    pthread_mutex_unlock(&control->lock);
}

void control_close(engine_control *control) {
    pthread_mutex_lock(&control->lock);
    control->doorbell = control->notifier = -1;
    pthread_mutex_unlock(&control->lock);
}

outcome report_fault(engine_control *control, int kind, int peer, int code) {
    pthread_mutex_lock(&control->lock);
    /* A fault that stops the engine must be the one that is explained. */
    int earlier = control->fault.kind;
    if (earlier == KF_NO_FAULT || (earlier <= KF_LANE_FAULT && kind > KF_LANE_FAULT))
        control->fault = (kf_fault){kind, peer, code};
    if (kind > KF_LANE_FAULT) atomic_store(&control->stop_after, 0);
    signal_eventfd(control->notifier);
    pthread_mutex_unlock(&control->lock);
    control_wake(control);
    return BLOCKED;
}

outcome report_garbled(engine_control *control, int peer) {
    return report_fault(control, KF_PROTOCOL_FAULT, peer, 0);
}
