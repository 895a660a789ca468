/* Working memory that grows to the largest size asked for, and loses its contents when it does. */
#pragma once
#include <errno.h>
#include <stdlib.h>

#include "common/control.h"

typedef struct {
    char *data;
    uint64_t bytes;
} work_buffer;

static inline void buffer_free(work_buffer *buffer) {
    free(buffer->data);
    *buffer = (work_buffer){0};
}

/* Returns 0, and reports a fault, if memory is short. */
static inline int buffer_reserve(work_buffer *buffer, uint64_t bytes, engine_control *control) {
    if (bytes <= buffer->bytes) return 1;
    buffer_free(buffer);
    if (posix_memalign((void **)&buffer->data, 64, bytes)) {
        report_fault(control, KF_SYSTEM_FAULT, -1, ENOMEM);
        return 0;
    }
    buffer->bytes = bytes;
    return 1;
}
