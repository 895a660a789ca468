/* A communicator's own thread. NCCL's rules, which it keeps:
 *   - The communicator does not block, and no other thread is ever inside it. Only then is an
 *     abort safe. An abort itself may block for long, which must hold up nobody.
 *   - After "in progress", nothing else is called until the state changes. The kernel may not be
 *     on the stream before that, so its event is recorded afterwards.
 *   - A device's kernels wait for each other, in the order of their turns.
 *   - An aborted kernel looks finished. So none counts as finished after a failure.
 * The functions here return 1, or 0 once the communicator has failed. */
#include <sched.h>

#include "cuda/check.h"
#include "cuda/communicator_state.h"

#define SECOND_NS 1000000000ull
/* An aborted kernel can make its peers' end with garbage. They get this long to hear first. */
#define ABORT_DELAY_NS (SECOND_NS / 10)
/* After a failure here, Python tells them and then allows the abort, unless it is held up. */
#define TELLING_NS SECOND_NS
/* Python times a launch out, and names the rank at fault. We do if it has not, this much later:
 * an embedded router's loop may itself be waiting for the stream. */
#define DEADLINE_MARGIN_NS (3 * SECOND_NS)
#define FINALIZE_NS (2 * SECOND_NS)

static cuda_event *_Atomic newest_launch[KF_MAX_DEVICES];

static int is_healthy(kf_communicator *n) { return !kf_communicator_look(n).failure; }

static int cuda_succeeds(kf_communicator *n, int result) {
    if (result == -KF_CUDA_WRONG_SUMS) return communicator_fail(n, "it gave wrong sums");
    if (result == -KF_CUDA_PINNED_LIMIT) return communicator_fail(n, "pinned memory is used up");
    return result >= 0 ||
           communicator_fail(n, "%s (CUDA error %d)", kf_cuda->GetErrorString(-result), -result);
}

static int nccl_succeeds(kf_communicator *n, int result) {
    if (!result || result == NCCL_IN_PROGRESS) return 1;
    const char *detail = kf_nccl->GetLastError(NULL);
    return communicator_fail(n, "%s (NCCL error %d) %s", kf_nccl->GetErrorString(result), result,
                             detail ? detail : "");
}

static int nccl_state(kf_communicator *n) {
    int state, error = kf_nccl->CommGetAsyncError(n->comm, &state);
    return error ? error : state;
}

/* Neither NCCL nor CUDA has anything to sleep on, so look less often the longer it takes. */
static uint64_t pause_after(uint64_t waited) { return smaller(20000 + waited / 8, 1000000); }

/* Takes the result of a call, and waits until that is no longer in progress. */
static int completes(kf_communicator *n, int result, uint64_t limit_ns) {
    for (uint64_t start = now_ns(); nccl_succeeds(n, result) && is_healthy(n);) {
        if (!(result = nccl_state(n))) return 1;
        uint64_t waited = now_ns() - start;
        if (waited > limit_ns) return 0;
        if (waited < 200000) sched_yield();
        else sleep_ns(pause_after(waited));
    }
    return 0;
}

static int queue_step(kf_communicator *n, const nccl_launch *launch, const kf_nccl_step *step) {
    char *in = launch->input ? launch->input + step->input_offset_bytes : NULL;
    char *out = launch->output ? launch->output + step->output_offset_bytes : NULL;
    int type = launch->program.type, op = launch->program.op, peer = step->peer;
    int is_root = peer == n->setup.rank;
    size_t count = step->count;
    cuda_stream *stream = n->stream->handle;
    switch (step->function) {
    case KF_NCCL_ALL_REDUCE:
        return kf_nccl->AllReduce(in, out, count, type, op, n->comm, stream);
    case KF_NCCL_REDUCE:
        return kf_nccl->Reduce(in, is_root ? out : in, count, type, op, peer, n->comm, stream);
    case KF_NCCL_BROADCAST:
        return kf_nccl->Broadcast(is_root ? in : out, out, count, type, peer, n->comm, stream);
    case KF_NCCL_ALL_GATHER:
        return kf_nccl->AllGather(in, out, count, type, n->comm, stream);
    case KF_NCCL_REDUCE_SCATTER:
        return kf_nccl->ReduceScatter(in, out, count, type, op, n->comm, stream);
    case KF_NCCL_SEND:
        return kf_nccl->Send(in, count, type, peer, n->comm, stream);
    default:
        return kf_nccl->Recv(out, count, type, peer, n->comm, stream);
    }
}

static int queue_launch(kf_communicator *n, const nccl_launch *launch, uint64_t number) {
    cuda_stream *stream = n->stream->handle;
    cuda_event *awaited[] = {launch->produced[0], launch->produced[1],
                             newest_launch[n->setup.device]};
    for (int i = 0; i < 3; i++)
        if (awaited[i] && !cuda_succeeds(n, CUDA(StreamWaitEvent, stream, awaited[i], 0))) return 0;
    if (!nccl_succeeds(n, kf_nccl->GroupStart())) return 0;
    for (int i = 0; i < launch->program.step_count; i++)
        if (!nccl_succeeds(n, queue_step(n, launch, &launch->program.steps[i]))) break;
    cuda_event **end = &n->stream->segments[number % LAUNCH_WINDOW];
    if (!completes(n, kf_nccl->GroupEnd(), UINT64_MAX)) return 0;
    if (!cuda_succeeds(n, kf_cuda_record(end, stream))) return 0;
    newest_launch[n->setup.device] = *end;
    return 1;
}

/* The engine passes rank 0's id on, and fails the communicator if all this takes too long. */
static int connect_ranks(kf_communicator *n) {
    nccl_id id;
    if (n->setup.rank == 0) {
        if (!nccl_succeeds(n, kf_nccl->GetUniqueId(&id))) return 0;
        communicator_set_id(n, &id);
    }
    pthread_mutex_lock(&n->lock);
    while (!n->has_id && !n->status.failure) pthread_cond_wait(&n->changed, &n->lock);
    id = n->id;
    pthread_mutex_unlock(&n->lock);
    if (!is_healthy(n)) return 0;
    nccl_config config = {sizeof config, NCCL_CONFIG_MAGIC, NCCL_CONFIG_VERSION, .blocking = 0,
                          NCCL_UNSET, NCCL_UNSET, NCCL_UNSET, NULL};
    int result = kf_nccl->CommInitRankConfig(&n->comm, n->setup.size, id, n->setup.rank, &config);
    return completes(n, result, UINT64_MAX);
}

static int multiple_of(int rank) { return 1 + rank % 7; }

/* In two calls, since NCCL has other protocols for a few bytes than for many. */
static int passes_check(kf_communicator *n) {
    enum { FEW = 4 };
    sum_check check;
    int own = multiple_of(n->setup.rank);
    int result = check_begin(&check, n->setup.device, n->stream->handle, own);
    if (!cuda_succeeds(n, result)) return 0;
    kf_nccl_step steps[] = {
        {KF_NCCL_ALL_REDUCE, 0, FEW, 0, 0},
        {KF_NCCL_ALL_REDUCE, 0, CHECK_COUNT - FEW, FEW * sizeof(float), FEW * sizeof(float)},
    };
    for (int i = 0; i < 2; i++) {
        char *numbers = (char *)check.on_device;
        nccl_launch launch = {{KF_NCCL_FLOAT32, KF_NCCL_SUM, &steps[i], 1}, numbers, numbers, {0}};
        if (!queue_launch(n, &launch, 0)) return 0;
    }
    int total = 0;
    for (int rank = 0; rank < n->setup.size; rank++) total += multiple_of(rank);
    for (result = check_collect(&check); !result; result = check_compare(&check, total)) {
        if (!nccl_succeeds(n, nccl_state(n)) || !is_healthy(n)) return 0;
        sleep_ns(100000);
    }
    if (!cuda_succeeds(n, result)) return 0;
    pthread_mutex_lock(&n->lock);
    n->is_checked = 1;
    notify_and_unlock(n);
    return 1;
}

/* Counts the launch `number` if it has finished. Fails it if it has `waited` too long. */
static int has_finished(kf_communicator *n, uint64_t number, uint64_t waited) {
    int result = CUDA(EventQuery, n->stream->segments[number % LAUNCH_WINDOW]);
    if (!nccl_succeeds(n, nccl_state(n))) return 0;
    if (result == -CUDA_NOT_READY) {
        uint64_t timeout = n->timeouts_ns[number % LAUNCH_WINDOW];
        if (waited < timeout + DEADLINE_MARGIN_NS) return 0;
        return communicator_fail(n, "a kernel timed out after %g s", (double)timeout / 1e9);
    }
    if (!cuda_succeeds(n, result)) return 0;
    pthread_mutex_lock(&n->lock);
    if (!n->status.failure) n->status.finished = number;
    notify_and_unlock(n);
    return 1;
}

static void serve(kf_communicator *n) {
    uint64_t waited = 0; /* for the oldest launch */
    pthread_mutex_lock(&n->lock);
    while (!n->status.failure && !n->is_closing) {
        uint64_t launched = n->launched, finished = n->status.finished, before = now_ns();
        int has_new = launched < n->status.launches;
        if (!has_new && finished == launched) {
            pthread_cond_wait(&n->changed, &n->lock);
            continue;
        }
        pthread_mutex_unlock(&n->lock);
        if (has_new && queue_launch(n, &n->next, launched + 1)) {
            pthread_mutex_lock(&n->lock);
            n->launched++;
            notify_and_unlock(n);
        }
        int has_moved = finished < launched && has_finished(n, finished + 1, waited);
        pthread_mutex_lock(&n->lock);
        if (!has_moved && n->launched == n->status.launches) {
            struct timespec until = timespec_of(now_ns() + pause_after(waited));
            pthread_cond_timedwait(&n->changed, &n->lock, &until);
        }
        /* A long gap is a suspended job, and does not count. */
        waited = has_moved ? 0 : waited + smaller(now_ns() - before, SECOND_NS);
    }
    pthread_mutex_unlock(&n->lock);
}

static void end_communicator(kf_communicator *n) {
    /* Finalizing sends what peers still lack, and may wait for those that have yet to leave. */
    if (is_healthy(n) && completes(n, kf_nccl->CommFinalize(n->comm), FINALIZE_NS)) {
        kf_nccl->CommDestroy(n->comm);
        return;
    }
    struct timespec until = timespec_of(now_ns() + TELLING_NS);
    pthread_mutex_lock(&n->lock);
    int is_busy = n->status.finished < n->status.launches;
    while (is_busy && !n->may_abort && !pthread_cond_timedwait(&n->changed, &n->lock, &until)) {}
    pthread_mutex_unlock(&n->lock);
    if (is_busy) sleep_ns(ABORT_DELAY_NS);
    kf_nccl->CommAbort(n->comm);
}

void run_nccl(kf_communicator *n) {
    cuda_scope scope; /* never left */
    if (!cuda_succeeds(n, kf_cuda_enter(n->setup.device, &scope))) return;
    if (!cuda_succeeds(n, kf_stream_take(n->setup.device, &n->stream))) return;
    if (connect_ranks(n) && passes_check(n)) serve(n);
    if (n->comm) end_communicator(n);
    if (CUDA(StreamQuery, n->stream->handle) == 0) kf_stream_give_back(n->stream);
}
