/* Runs any plan over the lanes, in pipelined segments.
 *
 * Each block is cut into segments, and pass p of the plan handles segment p of every block. Each
 * queue walks its steps pass after pass, at its own pace. A step counts the elements it is done
 * with, and may go as far as its dependencies have, so data flows on before a segment is whole. */
#pragma once
#include "net/lane.h"

/* Only the driver uses it. */
typedef struct {
    lane_set *lanes;
    work_buffer done;    /* a count for each step */
    work_buffer cursors; /* one for each queue */
    work_buffer scratch;
    work_buffer bounce; /* received data on its way to a reduction, if a lane cannot peek */
    uint64_t lowest_pass;
} executor_state;

/* Returns 0, and reports a fault, if memory is short. */
int executor_begin(executor_state *s, const kf_stage *stage);
outcome executor_advance(executor_state *s, const kf_stage *stage, stage_arrays arrays);
void executor_free(executor_state *s);
