/* One trial of a group: every rank has several threads that make calls, and one that does what the
 * event loop does. That attaches lanes late, reads the notifier, and stops and closes the engine.
 *
 * The test's own atomics are relaxed, so that they order nothing that the engine does not. */
#include <stdlib.h>
#include <string.h>

#include "engine/state.h"
#include "races.h"

#define LOAD(variable) atomic_load_explicit(&(variable), memory_order_relaxed)
#define ADD(variable, amount) atomic_fetch_add_explicit(&(variable), amount, memory_order_relaxed)

/* Caller 0 of each rank makes the unnamed calls. */
enum { CALLERS = 3, BATCHES = 16, MAX_BATCH = 4 };

typedef enum { RUN_TO_END, STOP_MIDWAY, CLOSE_MIDWAY, ENDINGS } ending;

static const layout layouts[] = {
    {2, {0, 0}}, {3, {0, 0, 0}}, {2, {0, 1}}, {3, {0, 1, 2}}, {4, {0, 0, 1, 1}}, {4, {0, 1, 1, 2}},
};

typedef struct {
    group *group;
    uint64_t seed;
    ending ending;
    uint64_t total_calls, calls_before_ending; /* of one rank */
    call_counts *counts;
    _Atomic int is_ending;
} trial;

typedef struct {
    trial *trial;
    int rank, number;
    rank_state *state;
    uint64_t random; /* its own: how it waits differs from rank to rank */
    pthread_t thread;
} actor;

typedef struct {
    kf_call *call;
    way way;
    uint32_t id, *input, *output;
} job;

/* Both are the same on every rank. */
static int batch_size(const trial *t, int caller, int batch) {
    uint64_t random = t->seed << 16 | (uint64_t)(caller * BATCHES + batch);
    return random_below(&random, 2) ? 1 : 1 + (int)random_below(&random, MAX_BATCH);
}

static way way_of(const trial *t, uint32_t id) {
    uint64_t random = ~t->seed << 16 | id;
    return random_below(&random, t->group->has_one_board ? WAYS : BOARD);
}

static job prepare_job(actor *a, int batch, int place) {
    uint32_t id = (uint32_t)((a->number * BATCHES + batch) * MAX_BATCH + place);
    job j = {.way = way_of(a->trial, id), .id = id};
    const kf_program *program = &a->state->programs.programs[j.way];
    uint64_t bytes = program->input_bytes;
    /* Each batch overwrites the arena arrays of the last, which no peer may still be reading. */
    int64_t offset = (a->number * MAX_BATCH + place) * 2 * 4 * MAX_COUNT;
    j.input = j.way == DIRECT ? (uint32_t *)(a->state->arena + offset) : malloc(2 * bytes);
    j.output = j.input + bytes / 4;
    for (uint32_t i = 0; i < bytes / 4; i++) j.input[i] = (uint32_t)(a->rank + 1) * (id + i + 1);
    memset(j.output, 0, bytes);
    CHECK(j.call = kf_call_new(program, j.input, j.output));
    if (j.way == DIRECT) j.call->shared_input = j.call->shared_output = &a->state->shared;
    return j;
}

/* Returns 0 if the engine has been stopped. */
static int check_and_free(actor *a, job *j) {
    trial *t = a->trial;
    int state = kf_call_state(j->call), size = t->group->size;
    if (state == KF_STOPPED) {
        CHECK(t->ending != RUN_TO_END);
        ADD(t->counts->stopped, 1);
    } else if (j->way == MISMATCH) {
        CHECK(state == KF_MISMATCHED && j->call->ranks[1] == size - 1);
        for (int side = 0; side < 2; side++)
            CHECK(atoi(j->call->descriptions[side]) == j->call->ranks[side]);
    } else {
        CHECK(state == KF_DONE && kf_call_is_agreed(j->call));
        for (uint32_t i = 0; i < j->call->program->output_bytes / 4; i++)
            CHECK(j->output[i] == (uint32_t)(size * (size + 1) / 2) * (j->id + i + 1));
    }
    if (state != KF_STOPPED) ADD(t->counts->done[j->way], 1);
    kf_call_free(j->call);
    if (j->way != DIRECT) free(j->input);
    return state != KF_STOPPED;
}

static void wait_for_notifier(actor *a, kf_call *c) {
    int seen = LOAD(a->state->notifications);
    kf_engine *engine = a->state->engine;
    for (int state = kf_watch(engine, c, 1); state == KF_PENDING; state = kf_call_state(c)) {
        while (kf_take_ended(engine)) {
        }
        while (LOAD(a->state->notifications) == seen && !LOAD(a->state->is_closed)) usleep(50);
        seen = LOAD(a->state->notifications);
    }
}

static void *wait_to_end(void *argument) {
    void **pair = argument;
    uint64_t start = now_ns();
    /* A wait also ends early when another thread asks for the driver's role. */
    while (kf_wait(pair[0], pair[1], HANG_SECONDS) == KF_PENDING) {}
    CHECK(now_ns() - start < HANG_SECONDS * 1e9);
    return NULL;
}

/* Sees a submitted call through in one of the ways that Python does. Returns as check_and_free. */
static int complete(actor *a, job *j) {
    kf_engine *e = a->state->engine;
    void *pair[] = {e, j->call};
    pthread_t helper;
    switch (random_below(&a->random, 8)) {
    case 0:
        while (kf_wait(e, j->call, random_below(&a->random, 100) * 1e-6) == KF_PENDING)
            CHECK(kf_call_is_submitted(j->call));
        break;
    case 1:
        wait_for_notifier(a, j->call);
        break;
    case 2:
        CHECK(!pthread_create(&helper, NULL, wait_to_end, pair));
        wait_to_end(pair);
        pthread_join(helper, NULL);
        break;
    case 3:
        kf_wait(e, j->call, random_below(&a->random, 300) * 1e-6);
        if (kf_detach(e, j->call) && j->way != DIRECT) {
            free(j->input);
            ADD(a->trial->counts->abandoned, orphan_call(e, j->call));
            return 1;
        }
        /* fall through */
    default:
        wait_to_end(pair);
    }
    return check_and_free(a, j);
}

static int run_batch(actor *a, int batch) {
    kf_engine *e = a->state->engine;
    int count = batch_size(a->trial, a->number, batch), is_named = a->number > 0, is_running = 1;
    int blocks = count == 1 && random_below(&a->random, 4);
    int rotation = is_named ? (int)random_below(&a->random, MAX_BATCH) : 0;
    job jobs[MAX_BATCH];
    for (int i = 0; i < count; i++) {
        job *j = &jobs[i];
        *j = prepare_job(a, batch, (i + rotation) % count);
        if (blocks && !is_named && random_below(&a->random, 2)) submit_and_wait(e, j->call, 1e-3);
        else kf_submit(e, j->call, is_named ? (uint64_t)1 << 63 | j->id : 0, !blocks);
    }
    if (!blocks && !random_below(&a->random, 3)) usleep(random_below(&a->random, 2000));
    for (int i = count - 1; i >= 0; i--) is_running &= complete(a, &jobs[i]);
    return is_running;
}

static void *make_calls(void *argument) {
    for (int batch = 0; batch < BATCHES && run_batch(argument, batch); batch++) {}
    return NULL;
}

static void read_notifier(actor *a) {
    uint64_t signals;
    poll(&(struct pollfd){.fd = a->state->notifier, .events = POLLIN}, 1, 1);
    if (read(a->state->notifier, &signals, sizeof signals) > 0) ADD(a->state->notifications, 1);
    kf_engine *e = a->state->engine;
    /* Only a peer that has closed its lanes is a reason for a fault. */
    CHECK(kf_engine_fault(e).kind <= KF_LANE_FAULT);
    CHECK(kf_engine_unnamed(e) <= BATCHES * MAX_BATCH && kf_engine_progress(e) < UINT64_MAX);
}

static void *close_engine(void *engine) {
    kf_engine_close(engine);
    return NULL;
}

static void *stop_engine(void *engine) {
    kf_engine_stop(engine, 0);
    return NULL;
}

static void *run_loop(void *argument) {
    actor *a = argument;
    trial *t = a->trial;
    kf_engine *e = a->state->engine;
    for (int peer = 0; peer < t->group->size; peer++) {
        usleep(random_below(&a->random, 500));
        if (peer != a->rank) kf_engine_attach(e, peer, a->state->links[peer]);
    }
    while (kf_engine_finished(e) < t->calls_before_ending && !LOAD(t->is_ending)) read_notifier(a);
    if (t->ending != RUN_TO_END) ADD(t->is_ending, 1);
    if (t->ending == STOP_MIDWAY) {
        kf_engine_stop(e, kf_engine_finished(e) + random_below(&a->random, 3));
        for (int i = 0; i < 3; i++) read_notifier(a);
    }
    pthread_t rival;
    CHECK(!pthread_create(&rival, NULL, a->rank % 2 ? close_engine : stop_engine, e));
    close_rank(t->group, a->rank);
    pthread_join(rival, NULL);
    return NULL;
}

void stress_engines(uint64_t seed, call_counts *counts) {
    uint64_t random = seed, layout_count = sizeof layouts / sizeof *layouts;
    trial t = {.seed = seed, .ending = seed / layout_count % ENDINGS, .counts = counts};
    int use_rings = seed / layout_count / ENDINGS % 2;
    int oversubscribed = (int)random_below(&random, 2);
    group *g = t.group = group_new(&layouts[seed % layout_count], use_rings, oversubscribed);
    for (int i = 0; i < CALLERS * BATCHES; i++)
        t.total_calls += (uint64_t)batch_size(&t, i / BATCHES, i % BATCHES);
    t.calls_before_ending =
        t.ending == RUN_TO_END ? t.total_calls : random_below(&random, (uint32_t)t.total_calls);

    /* The main thread is one of the callers, since only it takes the role from a worker. */
    actor actors[MAX_RANKS * (CALLERS + 1)];
    int actor_count = g->size * (CALLERS + 1);
    int on_main_thread = (int)random_below(&random, (uint32_t)(g->size * CALLERS));
    for (int i = 0; i < actor_count; i++) {
        int rank = i % g->size, number = i / g->size;
        actor *a = &actors[i];
        *a = (actor){&t, rank, number, &g->ranks[rank], .random = seed << 8 | (uint64_t)i};
        if (i != on_main_thread)
            CHECK(!pthread_create(&a->thread, NULL, number < CALLERS ? make_calls : run_loop, a));
    }
    make_calls(&actors[on_main_thread]);
    for (int i = 0; i < actor_count; i++)
        if (i != on_main_thread) pthread_join(actors[i].thread, NULL);

    for (int rank = 0; rank < g->size; rank++) {
        const kf_journal_track *track = &g->ranks[rank].track;
        CHECK(track->open == 0 && track->begun == track->ended);
        CHECK(t.ending != RUN_TO_END || track->ended == t.total_calls);
    }
    group_free(g);
}
