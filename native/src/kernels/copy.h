/* Copies payloads, in place of memcpy. The ranges must not overlap. */
#pragma once
#include <stdint.h>

/* What copy_for_others has measured at one place in the code. One thread at a time may use it. */
typedef struct {
    uint64_t copies, cost[2]; /* nanoseconds per KiB: through the cache, and streaming */
    uint64_t margin_percent;  /* by which streaming must win */
} copy_timing;

void copy_payload(char *target, const char *source, uint64_t bytes);
/* Bypasses the cache, for data that this core will not read again soon. */
void copy_streaming(char *target, const char *source, uint64_t bytes);
/* Copies to memory that other cores read, in whichever of those two ways has been faster. */
void copy_for_others(copy_timing *timing, char *target, const char *source, uint64_t bytes);
