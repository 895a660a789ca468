/* Keeps a recorder's open calls in the order that they began, and its ended ones in a ring. */
#include <string.h>

#include "engine/state.h"

static uint64_t read_clock(const kf_recorder *r) {
    struct timespec now;
    clock_gettime(r->is_precise ? CLOCK_MONOTONIC : CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

static uint64_t mix(uint64_t checksum, uint64_t word) { return checksum * 0x2545F491 + word; }

static inline void describe(kf_journal_entry *entry, const kf_recorded_call *note) {
    uint64_t crcs = note->label->crc;
    memcpy(entry->label, note->label->bytes, KF_LABEL_BYTES);
    if (note->name) {
        memcpy(entry->name, note->name->bytes, KF_NAME_BYTES);
        crcs |= note->name->crc << 32;
    } else {
        entry->name[0] = 0;
    }
    entry->begun_ns = note->begun_ns;
    entry->checksum = mix(crcs, note->begun_ns);
}

void kf_record_begin(kf_recorder *r, kf_recorded_call *note) {
    note->begun_ns = note->agreed_ns = read_clock(r);
    note->older = r->newest;
    note->newer = NULL;
    if (!r->oldest) describe(&r->track->oldest, note);
    *(r->oldest ? &r->newest->newer : &r->oldest) = note;
    r->newest = note;
    atomic_thread_fence(memory_order_release);
    r->track->begun++;
    r->track->open++;
}

void note_agreement(const kf_recorder *r, kf_recorded_call *note) {
    if (r && r->is_precise) note->agreed_ns = read_clock(r);
}

void kf_record_end(kf_recorder *r, kf_recorded_call *note, int state) {
    kf_journal_track *track = r->track;
    kf_journal_entry *entry = &r->ring[track->ended & r->ring_mask];
    uint64_t now = read_clock(r);
    describe(entry, note);
    entry->agreed_ns = note->agreed_ns;
    entry->ended_ns = now;
    entry->rank = track->rank;
    entry->state = state;
    uint64_t timed = mix(mix(entry->checksum, entry->agreed_ns), now);
    entry->checksum = mix(mix(mix(timed, (uint32_t)entry->rank), (uint32_t)state), track->ended);
    /* A reader takes only the entries that `ended` counts. */
    atomic_thread_fence(memory_order_release);
    track->ended++;
    track->open--;
    track->busy_ns += now - note->begun_ns;
    track->waited_ns += note->agreed_ns - note->begun_ns;
    track->bytes += note->bytes;
    *(note->older ? &note->older->newer : &r->oldest) = note->newer;
    *(note->newer ? &note->newer->older : &r->newest) = note->older;
    if (!note->older && r->oldest) describe(&track->oldest, r->oldest);
}
