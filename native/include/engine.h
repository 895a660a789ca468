/* The engine of one rank in one group: it agrees with the other ranks on calls, then runs them.
 *
 * It is a resumable state machine that one thread drives at a time: a caller that waits, or else
 * the engine's own worker, which never takes the GIL. Any thread may call these functions. */
#pragma once
#include <stdint.h>
#include "communicator.h"
#include "journal.h"
#include "link.h"
#include "mirror.h"
#include "nccl_program.h"
#include "program.h"

/* Calls with a key of their own that may be in flight. All must fit in one ballot. */
#define KF_MAX_KEYED_CALLS 8192

typedef struct kf_engine kf_engine;

/* A wake-up is an empty ballot, which only tells its receiver that a round has begun. */
enum kf_hop_send { KF_SEND_NOTHING, KF_SEND_WAKE_UP, KF_SEND_BALLOT };
enum kf_hop_receive {
    KF_RECEIVE_NOTHING,
    KF_RECEIVE_WAKE_UP,
    KF_MERGE_BEFORE, /* merge the peer's ballot with ours, as the left operand */
    KF_MERGE_AFTER,  /* as the right operand */
    KF_RECEIVE_RESULT
};

/* One step of the fixed pattern on which ballots travel between hosts. */
typedef struct {
    int peer, send, receive;
} kf_hop;

typedef struct {
    int rank, size;
    int doorbell;       /* an eventfd that wakes the driving thread */
    int notifier;       /* an eventfd that the engine signals on a fault or a watched call's end */
    int oversubscribed; /* ranks outnumber cores, so spinning only delays the rank we wait for */
    const kf_hop *hops;
    int hop_count;
    /* A board is shared memory, and its members are the ranks that map it. A lone member has no
     * board. Member 0 has the hops. */
    char *board;
    int member, member_count;
    const int *doorbells, *arenas; /* each member's descriptors */
    kf_recorder *recorder; /* or NULL */
} kf_setup;

/* KF_UNORDERED refuses an unnamed call made while another thread is inside a blocking one. */
enum kf_state { KF_DONE, KF_MISMATCHED, KF_STOPPED, KF_PENDING, KF_UNORDERED };

/* Those of a call's arrays that are on a GPU, which stand for its `input` and `output`. */
typedef struct {
    kf_mirror_arrays arrays;
    /* With these two, this rank offers NCCL. An engine only ever gets one communicator. */
    kf_communicator *communicator;
    const kf_nccl_program *program;
    int must_finish; /* on the device, before the call ends */
    double timeout;
    uint64_t launch; /* set by the engine if NCCL has got the arrays, even if the call is stopped */
} kf_gpu_call;

/* An array of `kf.empty`. */
typedef struct {
    char *address;
    uint64_t bytes, offset; /* in this rank's arena */
    int is_withdrawn;       /* a failed call has made some of its pages private */
} kf_shared_array;

typedef struct {
    const kf_program *program;
    void *input, *output;
    kf_gpu_call *gpu; /* or NULL */
    kf_shared_array *shared_input, *shared_output; /* in which those lie, or NULL */
    uint64_t key;
    const kf_journal_text *name; /* for the journal, or NULL */
    void *residual; /* for error feedback: as long as the output, in its partial type. Or NULL */
    /* Set by the engine, and valid once the call has ended. */
    uint64_t order; /* how many calls finished before it */
    int ranks[2]; /* two ranks that disagree, and what they passed */
    char (*descriptions)[KF_DESCRIPTION_BYTES];
} kf_call;

enum kf_fault_kind {
    KF_NO_FAULT, KF_NCCL_FAULT, KF_LANE_FAULT, KF_SYSTEM_FAULT, KF_DEVICE_FAULT, KF_PROTOCOL_FAULT
};

typedef struct {
    int kind, peer, code;
} kf_fault;

uint64_t kf_board_bytes(int member_count);

/* Everything that `setup` points to must outlive the engine. NULL if memory is short. */
kf_engine *kf_engine_new(const kf_setup *setup);
/* Ends every call and the worker. Afterwards no lane, board or descriptor is touched again. */
void kf_engine_close(kf_engine *engine);
void kf_engine_free(kf_engine *engine);
void kf_engine_attach(kf_engine *engine, int peer, kf_link *link);
/* Once `finished` calls have ended, every other call ends as KF_STOPPED. */
void kf_engine_stop(kf_engine *engine, uint64_t finished);
/* How many calls have finished, and how many unnamed ones have been submitted. */
uint64_t kf_engine_finished(kf_engine *engine);
uint64_t kf_engine_unnamed(kf_engine *engine);
/* Grows whenever anything moves. */
uint64_t kf_engine_progress(kf_engine *engine);
/* The first fault. After one of NCCL or a lane the engine waits to be stopped; others stop it. */
kf_fault kf_engine_fault(kf_engine *engine);

kf_call *kf_call_new(const kf_program *program, void *input, void *output);
/* Only for a call that has ended or was never submitted. */
void kf_call_free(kf_call *call);
int kf_call_state(kf_call *call);
int kf_call_is_agreed(kf_call *call);
int kf_call_is_submitted(kf_call *call);
/* Key 0 makes it the next unnamed call. With `background` 0, the caller must go on to kf_wait. */
void kf_submit(kf_engine *engine, kf_call *call, uint64_t key, int background);
/* Returns the call's state: when it ends, on a signal, or after about `seconds`. While that is
 * KF_PENDING, nobody may be driving: the caller must go on to kf_wait, kf_watch or kf_detach. */
int kf_wait(kf_engine *engine, kf_call *call, double seconds);
/* Asks for the notifier to be signalled when the call ends. Returns its state. */
int kf_watch(kf_engine *engine, kf_call *call, uint64_t token);
/* The token of a watched call that has ended, newest first, or 0. A fault can lose some. */
uint64_t kf_take_ended(kf_engine *engine);
/* Moves the call onto private copies of its arrays, to finish for the other ranks' sake.
 * Returns 0 if it cannot, because memory is short or others reach the arrays directly. */
int kf_detach(kf_engine *engine, kf_call *call);

/* From now on, this process's waiters sleep almost at once: spinning uses up a CPU quota. */
void kf_spin_briefly(void);
/* How long a waiter spins before it sleeps. */
double kf_spin_seconds(void);
