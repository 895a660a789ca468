/* Small types and functions that every folder uses. */
#pragma once
#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* The result of an `advance` function. None of those blocks, and each does a bounded amount of
 * work. One that is BLOCKED has noted in the board's or the lanes' state what it waits for. */
typedef enum { BLOCKED, MOVED, FINISHED } outcome;

/* Where a stage's tile begins in its two arrays. */
typedef struct {
    char *input, *output;
} stage_arrays;

static inline uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* For a known size, compilers choose `rep stos`, which takes far longer to start than memset. */
static inline void *zero_bytes(void *memory, size_t size) {
    __asm__("" : "+r"(size));
    return memset(memory, 0, size);
}

static inline uint64_t read_clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

static inline uint64_t now_ns(void) { return read_clock_ns(CLOCK_MONOTONIC); }

static inline struct timespec timespec_of(uint64_t nanoseconds) {
    return (struct timespec){(time_t)(nanoseconds / 1000000000u),
                             (long)(nanoseconds % 1000000000u)};
}

static inline void sleep_ns(uint64_t nanoseconds) {
    struct timespec span = timespec_of(nanoseconds);
    nanosleep(&span, NULL);
}

/* After a call on a socket has failed: 0 if it only has to wait, else -errno. */
static inline int socket_failure(void) { return errno == EAGAIN || errno == EINTR ? 0 : -errno; }

static inline void signal_eventfd(int fd) {
    uint64_t one = 1;
    ssize_t ignored = write(fd, &one, sizeof one); /* fails only when already signalled */
    (void)ignored;
}
