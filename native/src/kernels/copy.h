/* Copies payloads, in place of memcpy. The ranges must not overlap. */
#pragma once
#include <stdint.h>

#include "copy_timing.h"
#include "reduce.h"

/* As kf_reduce, and stores the result in `copy` too, unless that is NULL. That takes a tenth less
 * time than copying afterwards. Like `target`, `copy` may be exactly one of the operands. */
void reduce_and_copy(void *target, void *copy, int target_type, const kf_operand *operands,
                     int operand_count, uint64_t count, int op, uint32_t divisor);

void copy_payload(char *target, const char *source, uint64_t bytes);
/* Bypasses the cache, for data that this core will not read again soon. */
void copy_streaming(char *target, const char *source, uint64_t bytes);
/* Copies in the way given, and notes how long that took. */
void copy_timed(copy_timing *timing, int streams, char *target, const char *source, uint64_t bytes);

static inline int streaming_wins(const copy_timing *timing) {
    return timing->cost[1] * (100 + timing->margin_percent) < timing->cost[0] * 100;
}

/* Copies to memory that other cores read, in whichever of those two ways has been faster. */
void copy_for_others(copy_timing *timing, char *target, const char *source, uint64_t bytes);
