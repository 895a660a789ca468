/* A call on NCCL takes a turn (cuda/turns.h), and is handed to the communicator's thread. The
 * first also connects. Every choice is made from a round's result, so all ranks make the same. */
#include "cuda/communicator_state.h"
#include "engine/state.h"

/* While they connect, ranks tell each other this often how far they are. */
#define VOTE_INTERVAL_NS 5000000

typedef struct {
    uint64_t newest, not_oldest; /* versions. The largest complement is that of the smallest */
    uint64_t gpus[];
} introduction;

typedef struct {
    uint64_t failed_rank; /* counted from 1 */
    uint64_t is_working;
    nccl_id id;
} vote;

static outcome share_words(kf_engine *e, call *c, uint64_t bytes, nccl_step next) {
    gpu_state *g = &e->driver.gpu;
    uint64_t count = bytes / sizeof *g->words;
    kf_inline_payload payload = {count, KF_UINT64, KF_MAX, 1, {0, count}, {0, count}};
    round_begin_aside(&e->driver.round, &c->public, &payload, g->words, g->words);
    g->step = next;
    return MOVED;
}

/* If not, the communicator's thread wakes us when that changes. */
static int is_idle(const gpu_state *g) {
    if (g->verdict != KF_PROVEN) return 1;
    kf_communicator_status status = kf_communicator_look(g->communicator);
    return status.finished == status.launches;
}

/* Only now, so that the call's path is known, and it loads what earlier calls have stored. */
static outcome open_mirror(kf_engine *e, call *c) {
    kf_mirror_arrays *arrays = &c->public.gpu->arrays;
    if (!is_idle(&e->driver.gpu)) return BLOCKED;
    int error = kf_mirror_open(arrays, &c->mirror);
    if (error) return report_fault(&e->control, KF_DEVICE_FAULT, -1, -error);
    if (arrays->source) c->public.input = kf_mirror_source(c->mirror);
    if (arrays->target) c->public.output = kf_mirror_target(c->mirror);
    return MOVED;
}

outcome gpu_begin(kf_engine *e, call *c) {
    gpu_state *g = &e->driver.gpu;
    if (!(c->offers & OFFERS_NCCL) || g->verdict > KF_PROVEN) return open_mirror(e, c);
    if (!g->communicator) {
        size_t bytes = sizeof(vote) + (size_t)e->setup.size * sizeof *g->words;
        if (!(g->words = malloc(bytes)))
            return report_fault(&e->control, KF_SYSTEM_FAULT, -1, ENOMEM);
        g->communicator = c->public.gpu->communicator;
        const kf_communicator_setup *setup = &g->communicator->setup;
        g->turn = (launch_turn){{0}, setup->device, 0, setup->group, &e->control};
    }
    c->phase = ON_NCCL;
    g->step = ARRIVED;
    g->words[0] = 0;
    /* A proposal holds up other groups, whose kernels a peer's earlier call may be waiting for. */
    return c->is_first_agreed ? MOVED : share_words(e, c, sizeof *g->words, ARRIVED);
}

static outcome decide(gpu_state *g, call *c, int verdict, int rank) {
    communicator_set_verdict(g->communicator, g->verdict = verdict, rank);
    g->step = verdict == KF_PROVEN ? POSTING : NO_STEP;
    if (verdict == KF_PROVEN) return MOVED;
    turn_end(&g->turn);
    c->phase = AGREED;
    return MOVED;
}

static outcome introduce(kf_engine *e, call *c) {
    gpu_state *g = &e->driver.gpu;
    size_t bytes = sizeof(introduction) + (size_t)e->setup.size * sizeof *g->words;
    introduction *own = memset(g->words, 0, bytes);
    own->newest = (uint64_t)kf_nccl->version;
    own->not_oldest = ~own->newest;
    own->gpus[e->setup.rank] = g->communicator->setup.gpu;
    return share_words(e, c, bytes, INTRODUCED);
}

static outcome begin_connecting(kf_engine *e, call *c) {
    gpu_state *g = &e->driver.gpu;
    const introduction *all = (introduction *)g->words;
    for (int rank = 1; rank < e->setup.size; rank++)
        for (int earlier = 0; earlier < rank; earlier++)
            if (all->gpus[earlier] == all->gpus[rank]) return decide(g, c, KF_GPU_SHARED, rank);
    if (all->newest != ~all->not_oldest) return decide(g, c, KF_VERSIONS_DIFFER, 0);
    communicator_start(g->communicator, &e->control);
    g->connect_deadline = now_ns() + (uint64_t)(g->communicator->setup.connect_seconds * 1e9);
    g->step = CONNECTING;
    return MOVED;
}

static outcome cast_vote(kf_engine *e, call *c) {
    gpu_state *g = &e->driver.gpu;
    kf_communicator *n = g->communicator;
    uint64_t now = now_ns();
    if ((e->driver.awaits_device = now < g->next_vote)) return BLOCKED;
    g->next_vote = now + VOTE_INTERVAL_NS;
    vote *own = (vote *)g->words;
    own->is_working = !communicator_is_checked(n, &own->id);
    if (own->is_working && now > g->connect_deadline)
        communicator_fail(n, "it did not connect and answer within %g s", n->setup.connect_seconds);
    own->failed_rank = kf_communicator_look(n).failure ? (uint64_t)e->setup.rank + 1 : 0;
    return share_words(e, c, sizeof *own, VOTED);
}

static outcome count_votes(gpu_state *g, call *c) {
    static const nccl_id none;
    const vote *all = (vote *)g->words;
    if (all->failed_rank) return decide(g, c, KF_CHECK_FAILED, (int)all->failed_rank - 1);
    if (!all->is_working) return decide(g, c, KF_PROVEN, 0);
    if (memcmp(&all->id, &none, sizeof none)) communicator_set_id(g->communicator, &all->id);
    g->step = CONNECTING;
    return MOVED;
}

outcome gpu_advance(kf_engine *e, call *c) {
    gpu_state *g = &e->driver.gpu;
    switch (g->step) {
    case ARRIVED:
        g->words[0] = turn_propose(&g->turn);
        return share_words(e, c, sizeof *g->words, NUMBERED);
    case NUMBERED:
        turn_fix(&g->turn, g->words[0]);
        g->step = AWAITING_TURN;
        /* fall through */
    case AWAITING_TURN:
        if (!turn_has_come(&g->turn)) return BLOCKED;
        if (g->verdict == KF_UNTRIED) return introduce(e, c);
        g->step = POSTING;
        /* fall through */
    case POSTING:
        if (!communicator_post(g->communicator, c->public.gpu, e->finished)) return BLOCKED;
        g->step = LAUNCHING;
        return MOVED;
    case LAUNCHING:
        if (!communicator_has_launched(g->communicator)) return BLOCKED;
        turn_end(&g->turn);
        g->step = FINISHING;
        /* fall through */
    case FINISHING:
        if (c->public.gpu->must_finish && !is_idle(g)) return BLOCKED;
        g->step = NO_STEP;
        return FINISHED;
    case INTRODUCED:
        return begin_connecting(e, c);
    case CONNECTING:
        return cast_vote(e, c);
    default:
        return count_votes(g, c);
    }
}

void gpu_stop(kf_engine *e) {
    gpu_state *g = &e->driver.gpu;
    if (!g->communicator) return;
    turn_end(&g->turn);
    communicator_detach(g->communicator);
    /* Its peers may never launch what it is launching. */
    if (g->step > AWAITING_TURN) kf_communicator_abort(g->communicator);
    g->communicator = NULL;
}
