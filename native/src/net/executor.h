/* Runs any plan over the lanes, in pipelined segments.
 *
 * Each block is cut into segments, and pass p of the plan handles segment p of every block. Each
 * queue walks its steps pass after pass, at its own pace. A step counts the elements it is done
 * with, and may go as far as its dependencies have, so data flows on before a segment is whole.
 *
 * In a compressed plan, every send and copy rounds its source to int8, a chunk at a time. With a
 * residual, a step that reads INPUT adds that to it. The error of rounding a block then replaces
 * the residual: a send from INPUT writes it, and so does the copy of the rank's own sum. The
 * error is kept here, and not by an optimizer, which sees neither a host's sum nor the second
 * rounding. One array holds both errors, since no rank rounds a block twice. */
#pragma once
#include "net/lane.h"

/* Only the driver uses it. */
typedef struct {
    lane_set *lanes;
    work_buffer done;    /* a count for each step */
    work_buffer cursors; /* one for each queue */
    work_buffer scratch;
    work_buffer bounce; /* received data on its way to a reduction, if a lane cannot peek */
    work_buffer packed; /* a chunk in int8 for each queue */
    char *residual;     /* where the stage's tile begins in it, or NULL */
    uint64_t lowest_pass;
} executor_state;

/* Returns 0, and reports a fault, if memory is short. */
int executor_begin(executor_state *s, const kf_stage *stage, void *residual);
outcome executor_advance(executor_state *s, const kf_stage *stage, stage_arrays arrays);
void executor_free(executor_state *s);
