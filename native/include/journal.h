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

/* Text ends at its first zero byte. Its CRC-32 is worked out once, not for each call. */
typedef struct {
    uint64_t crc;
    char bytes[KF_NAME_BYTES];
} kf_text;

/* Times are on CLOCK_MONOTONIC. */
typedef struct {
    uint64_t checksum, begun_ns, agreed_ns, ended_ns;
    int32_t rank, state;
    char label[KF_LABEL_BYTES], name[KF_NAME_BYTES];
} kf_entry;

/* One group's calls. A later group may take the track over, and `ended` then counts on. */
typedef struct {
    uint64_t ended; /* entry n is at n modulo the ring's size */
    uint64_t begun, open, busy_ns, waited_ns, bytes;
    int32_t rank, is_collective;
    char group[72];
    kf_entry oldest; /* of the open calls: only when it began, its label and its name */
} kf_track;

/* An open call. `name` may be NULL. */
typedef struct kf_note {
    const kf_text *label, *name;
    uint64_t begun_ns, agreed_ns, bytes;
    struct kf_note *older, *newer;
} kf_note;

typedef struct {
    kf_track *track;
    kf_entry *ring;
    uint64_t ring_mask;
    int is_precise; /* if not, times are good to a few milliseconds, and much cheaper */
    kf_note *oldest, *newest;
} kf_recorder;

void kf_note_begin(kf_recorder *recorder, kf_note *note);
void kf_note_end(kf_recorder *recorder, kf_note *note, int state);
