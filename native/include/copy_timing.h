/* How long copies to memory that other cores read have taken. See src/kernels/copy.h. */
#pragma once
#include <stdint.h>

/* Zeroed at first. One thread at a time may use it. */
typedef struct {
    uint64_t copies, cost[2]; /* nanoseconds per KiB: through the cache, and streaming */
    uint64_t margin_percent;  /* by which streaming must win */
} copy_timing;
