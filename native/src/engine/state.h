/* The engine's state, and the functions that its parts call on each other.
 *
 * Only the thread that holds the driver's role touches it, or the lock while nobody has the role.
 * No `advance` function blocks, and each does a bounded amount of work. One that cannot go on
 * notes what it lacks in `wants`, which is what the driver then sleeps on. */
#pragma once
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <unistd.h>

#include "agreement/ballot.h"
#include "kernels/copy.h"
#include "engine.h"
#include "reduce.h"

typedef enum { BLOCKED, MOVED, FINISHED } outcome;

typedef enum { PROPOSED, AGREED, DISPUTED, RUNNING_STAGE, COMPUTED, STORING } call_phase;

typedef struct call {
    kf_call public;
    _Atomic int state;
    _Atomic int agreed;
    int watched, awaited, orphaned; /* under the engine's lock */
    int submitted, unnamed, direct, stage;
    call_phase phase;
    uint32_t position;
    char *private_copy;
    kf_recorded_call note;
    struct call *next;
} call;

typedef struct {
    call *head, *tail;
} call_queue;

/* Enough to take a small ballot's header and body in one system call. */
#define READ_AHEAD_BYTES 8192

typedef struct {
    kf_link *_Atomic link; /* attached from any thread */
    int wanted, failed;
    char *ahead;
    uint32_t ahead_start, ahead_end;
} lane;

#define ANY_MEMBER (-1)

typedef struct {
    int *lanes;
    int lane_count;
    int member; /* 0 for none, ANY_MEMBER, or the member's number plus 1 */
    int device;
} wants;

typedef struct {
    const char *base;
    uint64_t bytes;
} arena_view;

typedef enum { NO_ROUND, GATHERING, HOPPING, SPREADING } round_phase;

typedef struct {
    round_phase phase;
    call *rider;
    const kf_inline_payload *ride; /* NULL if nothing rides */
    kf_inline_payload explanation;
    ballot *ours, *theirs;
    int hop;
    uint64_t sent, received;
} round_state;

typedef struct {
    char *data;
    uint64_t bytes;
} growing;

typedef struct {
    uint64_t copies, cost[2]; /* nanoseconds per KiB: through the cache, and round it */
    uint64_t margin_percent;  /* by which streaming must win */
} copy_timing;

typedef struct {
    uint64_t step;
    growing spare;
    copy_timing give_timing, take_timing;
    int published;
    int exposed; /* peers may be reading our arrays */
    const char **inputs, **outputs;
} exchange_state;

typedef struct {
    int step;
    uint64_t pass;
    uint32_t partial_bytes; /* of an element that has only partly moved */
    char partial[16];
} queue_cursor;

typedef struct {
    growing done, cursors, scratch, bounce;
    uint64_t lowest_pass;
} executor_state;

typedef struct {
    char *input, *output;
} stage_arrays;

struct kf_engine {
    kf_setup setup;
    lane *lanes;
    wants wants;
    struct pollfd *polls;
    uint64_t board_step;
    int members_seen, core;
    int turned[4]; /* by step: whether cells lie with their readers */
    pid_t process;
    arena_view *arenas;
    kf_operand *operands;

    call_queue proposed, agreed;
    int has_news; /* a call has come since our last ballot */
    int has_unlisted;
    call **listed;
    uint32_t listed_count;
    round_state round;
    exchange_state exchange;
    executor_state executor;
    growing carry;
    uint64_t blocked_since;

    _Atomic int attention, sleeping, claimants;
    _Atomic uint64_t stop_after, finished, unnamed, progress;

    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t call_ended, role_free, work_waiting;
    call_queue inbox;
    uint64_t open_calls;
    call *blocking; /* the unnamed call that `blocked_thread` is inside, or NULL */
    pthread_t blocked_thread;
    enum { NOBODY, CALLER, WORKER } driving;
    int closing, has_worker, standing_by;
    uint64_t stand_by_until;
    pthread_t worker;
    kf_fault fault;
};

static inline uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline struct timespec timespec_of(uint64_t nanoseconds) {
    return (struct timespec){(time_t)(nanoseconds / 1000000000u),
                             (long)(nanoseconds % 1000000000u)};
}

static inline kf_span chunk_of(kf_span span, uint64_t chunk, uint64_t index) {
    uint64_t start = smaller(span.count, index * chunk);
    return (kf_span){span.offset + start, smaller(chunk, span.count - start)};
}

static inline void queue_push(call_queue *queue, call *c) {
    c->next = NULL;
    *(queue->head ? &queue->tail->next : &queue->head) = c;
    queue->tail = c;
}

static inline call *queue_pop(call_queue *queue) {
    call *c = queue->head;
    if (c) queue->head = c->next;
    return c;
}

static inline int state_of(const call *c) {
    return atomic_load_explicit(&c->state, memory_order_acquire);
}

static inline int is_shared(const call *c) {
    return c->public.shared_input >= 0 && c->public.shared_output >= 0;
}

/* lane.c: the first two return the bytes moved. */
uint64_t lane_send(kf_engine *e, int peer, const void *data, uint64_t size);
uint64_t lane_receive(kf_engine *e, int peer, void *data, uint64_t size);
int lane_has_input(kf_engine *e, int peer);

/* board.c */
char *board_next_slot(kf_engine *e);
const char *board_slot(kf_engine *e, int member);
char *board_cell(kf_engine *e, int from, int to, uint64_t cell_bytes, int steps_ahead);
void board_turn_cells(kf_engine *e);
void board_keep_cells_at_home(kf_engine *e);
void board_publish(kf_engine *e);
int board_all_published(kf_engine *e);
int board_someone_is_ahead(kf_engine *e);
int board_core(kf_engine *e, int member);
int board_announce_wait(kf_engine *e, int member);
void board_withdraw(kf_engine *e);
int board_someone_withdrew(kf_engine *e);

/* round.c */
int round_is_wanted(kf_engine *e);
void round_begin_agreement(kf_engine *e);
void round_begin_ride(kf_engine *e, call *c);
void round_begin_explanation(kf_engine *e, call *c);
outcome round_advance(kf_engine *e);

/* exchange.c, direct.c, executor.c */
outcome exchange_advance(kf_engine *e, const kf_stage *stage, stage_arrays arrays, const call *c);
outcome direct_advance(kf_engine *e, const kf_stage *stage, stage_arrays arrays, const call *c);
int executor_begin(kf_engine *e, const kf_stage *stage);
outcome executor_advance(kf_engine *e, const kf_stage *stage, stage_arrays arrays);

/* schedule.c: FINISHED means that no call is left. */
outcome schedule_advance(kf_engine *e);

/* waiting.c */
uint64_t now_ns(void);
void signal_eventfd(int fd);
void call_for_attention(kf_engine *e);
int wait_for_wants(kf_engine *e, uint64_t now, uint64_t deadline, int in_background);
void ask_for_short_time_slices(void);

/* engine.c */
void report_fault(kf_engine *e, int kind, int peer, int code);
outcome report_garbled(kf_engine *e, int peer); /* -1 if the sender is not known */
int reserve(kf_engine *e, growing *memory, uint64_t bytes);

/* copying.c */
void copy_streaming(char *target, const char *source, uint64_t bytes);
void copy_for_others(copy_timing *timing, char *target, const char *source, uint64_t bytes);

/* journal.c */
void note_agreement(const kf_recorder *recorder, kf_recorded_call *note);

/* call.c */
int orphan_call(kf_engine *e, kf_call *c);

/* driver.c */
void end_call(kf_engine *e, call *c, int state);
int submit_and_wait(kf_engine *e, kf_call *c, double seconds);
void claim_role(kf_engine *e);
void release_role(kf_engine *e);
