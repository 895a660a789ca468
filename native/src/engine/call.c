/* Makes, detaches and frees calls. */
#include <string.h>

#include "engine/state.h"

kf_call *kf_call_new(const kf_program *program, void *input, void *output) {
    call *c = malloc(sizeof *c);
    if (!c) return NULL;
    *c = (call){.public = {.program = program, .input = input, .output = output}};
    atomic_init(&c->state, KF_PENDING);
    return &c->public;
}

void kf_call_free(kf_call *public) {
    if (((call *)public)->private_copy || public->descriptions) { /* seldom */
        free(((call *)public)->private_copy);
        free(public->descriptions);
    }
    free(public);
}

int kf_call_state(kf_call *public) { return state_of((call *)public); }
int kf_call_is_submitted(kf_call *public) { return atomic_load(&((call *)public)->is_submitted); }
int kf_call_is_agreed(kf_call *public) { return atomic_load(&((call *)public)->is_agreed); }

static int move_to_private_copy(call *c) {
    kf_call *public = &c->public;
    if (public->gpu || own_offers(c)) return 0;
    uint64_t input_bytes = public->program->input_bytes,
             output_bytes = public->program->output_bytes;
    char *copy = malloc(input_bytes + output_bytes + 1);
    if (!copy) return 0;
    if (input_bytes) memcpy(copy, public->input, input_bytes);
    /* A running call forwards what it has already written. */
    if (output_bytes && c->phase != PROPOSED)
        memcpy(copy + input_bytes, public->output, output_bytes);
    public->input = c->private_copy = copy;
    public->output = copy + input_bytes;
    return 1;
}

int kf_detach(kf_engine *e, kf_call *public) {
    call *c = (call *)public;
    pthread_mutex_lock(&e->threads.lock);
    if (e->threads.blocking_call == c) e->threads.blocking_call = NULL;
    pthread_mutex_unlock(&e->threads.lock);
    claim_role(e);
    int detached = state_of(c) != KF_PENDING || c->private_copy || move_to_private_copy(c);
    release_role(e);
    return detached;
}

/* Frees the call, or returns 1 and leaves that to the engine if it has not ended. */
int orphan_call(kf_engine *e, kf_call *public) {
    call *c = (call *)public;
    pthread_mutex_lock(&e->threads.lock);
    int is_pending = c->is_orphaned = state_of(c) == KF_PENDING;
    pthread_mutex_unlock(&e->threads.lock);
    if (!is_pending) kf_call_free(public);
    return is_pending;
}
