/* A program is everything one rank does in one collective call, as read-only data.
 * Python compiles it once for each signature. Offsets and counts are in elements unless named. */
#pragma once
#include <stdint.h>
#include "journal.h"

/* Segments of a block that may be under way at once, and that scratch has room for. */
#define KF_SEGMENT_WINDOW 8
#define KF_DESCRIPTION_BYTES 512
/* The largest payload that can travel inside a ballot, in its partial type. */
#define KF_MAX_INLINE_BYTES 262144
/* A rank's staging memory on the board is two slots of this size. */
#define KF_SLOT_BYTES 1048576

enum kf_buffer { KF_INPUT, KF_OUTPUT, KF_SCRATCH };
enum kf_action { KF_SEND, KF_RECEIVE, KF_REDUCE, KF_COPY };

typedef struct {
    uint64_t offset, count;
} kf_span;

/* A plan's step with its block resolved. */
typedef struct {
    int action, peer, source, target, wire, incoming_first;
    uint64_t source_offset, target_offset, count;
    int first_dependency, dependency_count;
    int next; /* the next step of the same queue, or -1 */
    uint64_t residual_offset;
} kf_step;

/* Steps run in queues: one for the sends to each peer, one for the receives, one for copies. */
typedef struct {
    const kf_step *steps;
    const int *dependencies;
    const int *queue_heads;
    int step_count, queue_count;
    uint64_t segment, scratch_count;
    int is_compressed; /* every send and copy rounds to int8: see executor.h */
} kf_plan;

/* Spans may be empty, so these four patterns cover the collectives with a root too. */
enum kf_exchange_mode {
    KF_ALL_TO_ALL,     /* send[j] goes to member j; receive[j] comes from member j */
    KF_ALL_GATHER,     /* send[self] goes to everyone; receive[j] comes from member j */
    KF_REDUCE_SCATTER, /* member j reduces everyone's send[j] into its receive[j] */
    KF_ALL_REDUCE      /* member j reduces everyone's send[j]; receive[j] is that result */
};

/* A whole collective among the members of one host, through the board. */
typedef struct {
    int mode;
    int root;       /* the only member that receives a KF_ALL_REDUCE's result, or -1 */
    int is_one_way; /* the cells that a member writes are not those that it last read */
    const kf_span *send, *receive;
    uint64_t chunk;      /* elements of each span that move in one step */
    uint64_t chunks;     /* the same on all members */
    uint64_t cell_bytes; /* a slot has one cell for each member */
} kf_exchange;

/* One plan or exchange, on one tile of the call's arrays. */
typedef struct {
    const kf_plan *plan; /* exactly one of these two is set */
    const kf_exchange *exchange;
    /* KF_INPUT, KF_OUTPUT, or KF_SCRATCH for partial results that pass from stage to stage. */
    int input, output;
    uint64_t input_offset_bytes, output_offset_bytes;
    int input_type, output_type, op;
    uint32_t divisor;
    /* For mirrors: how much of each row the stage needs, and how much is final after it. */
    uint64_t needed_bytes, final_bytes;
    /* A plan in the background runs beside the next exchanges. It must have finished before another
     * plan, before an exchange that waits for it, and before the call's end. */
    int is_background, waits_for_plan;
} kf_stage;

/* A small call's data, which travels inside a ballot as one reduction of `count` elements.
 * This rank sends a span, with zeros around it, and receives a span of the result. A maximum of
 * bytes thus moves data unchanged. */
typedef struct {
    uint64_t count;
    int type, op;
    uint32_t divisor;
    kf_span send, receive;
} kf_inline_payload;

typedef struct {
    uint64_t digest; /* of the signature: equal on all ranks, or the call is a mismatch */
    kf_inline_payload inline_payload; /* count 0: the stages do the work */
    const kf_stage *stages;
    int stage_count;
    int may_run_in_place;
    uint64_t input_bytes, output_bytes, intermediate_bytes;
    kf_journal_text label; /* for the journal */
    char description[KF_DESCRIPTION_BYTES];
} kf_program;
