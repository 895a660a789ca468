/* Making, detaching and freeing calls. */
#include <stdlib.h>
#include <string.h>

#include "state.h"

/* How long kf_run waits before Python gets to look at signals and deadlines. */
#define RUN_SECONDS 0.05

kf_call *kf_call_new(const kf_program *program, void *input, void *output) {
    call *c = malloc(sizeof *c);
    if (!c) return NULL;
    /* The descriptions are large, and are written before they are read. */
    memset(c, 0, offsetof(kf_call, descriptions));
    memset((char *)c + sizeof c->public, 0, sizeof *c - sizeof c->public);
    c->public.program = program;
    c->public.input = input;
    c->public.output = output;
    c->public.shared_input = c->public.shared_output = -1;
    atomic_init(&c->state, KF_PENDING);
    return &c->public;
}

void kf_call_free(kf_call *public) {
    free(((call *)public)->private_copy);
    free(public);
}

int kf_call_state(kf_call *public) { return state_of((call *)public); }
int kf_call_is_submitted(kf_call *public) { return ((call *)public)->submitted; }
int kf_call_is_agreed(kf_call *public) { return atomic_load(&((call *)public)->agreed); }

static int move_to_private_copy(call *c) {
    kf_call *public = &c->public;
    if (public->mirror || is_shared(c)) return 0;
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
    claim_role(e);
    int detached = state_of(c) != KF_PENDING || c->private_copy || move_to_private_copy(c);
    release_role(e);
    return detached;
}

/* A stack, because a signal's handler may make calls of its own. */
static _Thread_local call *parked;

int kf_run_shared(kf_engine *e, const kf_program *program, void *input, void *output,
                  int64_t shared_input, int64_t shared_output) {
    uintptr_t reads = (uintptr_t)input, writes = (uintptr_t)output;
    int overlaps = reads < writes + program->output_bytes && writes < reads + program->input_bytes;
    if (overlaps && !(reads == writes && program->may_run_in_place)) return KF_DECLINED;
    call *c = (call *)kf_call_new(program, input, output);
    if (!c) return KF_DECLINED;
    c->public.shared_input = shared_input;
    c->public.shared_output = shared_output;
    kf_submit(e, &c->public, 0, 0);
    int state = kf_wait(e, &c->public, RUN_SECONDS);
    if (state == KF_DONE) {
        kf_call_free(&c->public);
    } else {
        c->parked_output = output;
        c->parked_before = parked;
        parked = c;
    }
    return state;
}

int kf_run(kf_engine *e, const kf_program *program, void *input, void *output) {
    return kf_run_shared(e, program, input, output, -1, -1);
}

kf_call *kf_parked(const kf_program *program, void *output) {
    int matches = parked && parked->public.program == program && parked->parked_output == output;
    return matches ? &parked->public : NULL;
}

void kf_unpark(kf_engine *e, kf_call *public) {
    call *c = (call *)public;
    parked = c->parked_before;
    pthread_mutex_lock(&e->lock);
    int is_pending = c->orphaned = state_of(c) == KF_PENDING;
    pthread_mutex_unlock(&e->lock);
    if (!is_pending) kf_call_free(public);
}
