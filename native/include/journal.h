/* Writes a rank's calls to shared memory, where others can read them while it is frozen or dead.
 *
 * `native/journal_file.py` reads these structs. A recorder has one writer at a time.
 *
 * Readers take no lock and cannot issue fences, so each entry has a checksum of its fields. One
 * that mixes two calls fails it, in whatever order the processor made the stores visible. */
#pragma once
#include <stdint.h>

#define KF_LABEL_BYTES 64
#define KF_NAME_BYTES 96
#define KF_TRACE_ENTRIES 16384

/* Text ends at its first zero byte. Its CRC-32 is worked out once, not for each call. */
typedef struct {
    uint64_t crc;
    char bytes[KF_NAME_BYTES];
} kf_journal_text;

/* One call. Times are on CLOCK_MONOTONIC. */
typedef struct {
    uint64_t checksum, begun_ns, agreed_ns, ended_ns;
    int32_t rank, state;
    char label[KF_LABEL_BYTES], name[KF_NAME_BYTES];
} kf_journal_entry;

/* The counters of one group's calls. A later group may reuse the track: `ended` counts on. */
typedef struct {
    uint64_t ended; /* entry n is at n modulo the ring's size */
    uint64_t begun, open, busy_ns, waited_ns, bytes;
    int32_t rank, is_collective;
    char group[72];
    kf_journal_entry oldest; /* of the open calls: only when it began, its label and its name */
} kf_journal_track;

/* An open call. `name` may be NULL. */
typedef struct kf_recorded_call {
    const kf_journal_text *label, *name;
    uint64_t begun_ns, agreed_ns, bytes;
    struct kf_recorded_call *older, *newer;
} kf_recorded_call;

/* Writes to one track. It lives in private memory. */
typedef struct {
    kf_journal_track *track;
    kf_journal_entry *ring;
    uint64_t ring_mask;
    int is_precise; /* if not, times are good to a few milliseconds, and much cheaper */
    kf_recorded_call *oldest, *newest;
    kf_journal_entry *trace; /* NULL, or a second ring of KF_TRACE_ENTRIES. Any thread may set it */
} kf_recorder;

void kf_record_begin(kf_recorder *recorder, kf_recorded_call *call);
void kf_record_end(kf_recorder *recorder, kf_recorded_call *call, int state);
