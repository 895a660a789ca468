/* An engine's state, by owner, and the functions that this folder's files call on each other.
 *
 * The *driver* is the one thread that holds the role of advancing the engine. `driver.c` passes the
 * role between threads, under `threads.lock`. */
#pragma once
#include "agreement/round.h"
#include "common/threads.h"
#include "engine/gpu.h"
#include "net/executor.h"
#include "shm/exchange.h"

typedef struct {
    uint64_t key;
    call *call;
} keyed_call;

/* Only the driver uses it, or a thread that holds `threads.lock` while there is no driver. */
typedef struct {
    call_queue proposed, agreed;
    call_queue backlog; /* calls that wait for room in `proposed`, which fits one ballot */
    keyed_call *sorted; /* those in `proposed`, by key. No two have the same */
    uint32_t proposed_count, unnamed_count;
    int lists_all;     /* since a short ballot was not enough */
    int has_new_calls; /* since our last ballot */
    int has_unlisted;  /* that ballot left some out */
    call **listed;     /* the calls on it, by key */
    uint32_t listed_count;
    work_buffer intermediate; /* partial results that pass from stage to stage */
    int awaits_device;
    uint64_t blocked_since;
    struct pollfd *polls;
    board_state board;
    lane_set lanes;
    round_state round;
    exchange_state exchange;
    executor_state executor;
    gpu_state gpu;
} driver_state;

/* Who drives, who waits, and what they hand to the driver. `lock` guards it, and the recorder. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t call_ended, role_free, work_waiting;
    enum { NOBODY, CALLER, WORKER } driving;
    _Atomic int role_waiters; /* which the driver reads without the lock */
    call_queue inbox;
    uint64_t open_calls;
    uint64_t *ended, ended_count, ended_room; /* tokens, for kf_take_ended */
    call *blocking_call; /* the unnamed call that `blocked_thread` is inside, or NULL */
    pthread_t blocked_thread;
    int is_closing, has_worker, worker_is_paused;
    uint64_t worker_paused_until;
    pthread_t worker;
} thread_state;

struct kf_engine {
    /* Constant. */
    kf_setup setup;
    pid_t process;
    /* Any thread may read these. The driver writes them, but `unnamed` is under `threads.lock`. */
    _Atomic uint64_t finished, progress, unnamed;
    engine_control control;
    driver_state driver;
    thread_state threads;
};

/* matching.c: the two ends of a round that finds the calls which every rank has made. */
void add_proposed(driver_state *d, call *c);
void propose_calls(kf_engine *e);
outcome accept_agreement(kf_engine *e);

/* schedule.c: FINISHED means that no call is left. */
outcome schedule_advance(kf_engine *e);

/* waiting.c */
int wait_until_unblocked(kf_engine *e, uint64_t now, uint64_t deadline, int is_worker);

/* call.c */
int orphan_call(kf_engine *e, kf_call *c);

/* driver.c */
void end_call(kf_engine *e, call *c, int state);
int submit_and_wait(kf_engine *e, kf_call *c, double seconds);
void claim_role(kf_engine *e);
void release_role(kf_engine *e);
