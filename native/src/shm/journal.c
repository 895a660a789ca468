/* Keeps a recorder's open calls in the order that they began, and its ended ones in a ring. */
#include "journal.h"

#include <stdatomic.h>
#include <string.h>

#include "common/common.h"

/* Coarse unless a timeline or metrics need more: the journal times even the smallest calls. */
static uint64_t read_clock(const kf_recorder *r) {
    return read_clock_ns(r->is_precise ? CLOCK_MONOTONIC : CLOCK_MONOTONIC_COARSE);
}

static uint64_t mix(uint64_t checksum, uint64_t word) { return checksum * 0x2545F491 + word; }

static inline void write_beginning(kf_journal_entry *entry, const kf_recorded_call *call) {
    uint64_t crcs = call->label->crc;
    memcpy(entry->label, call->label->bytes, KF_LABEL_BYTES);
    if (call->name) {
        memcpy(entry->name, call->name->bytes, KF_NAME_BYTES);
        crcs |= call->name->crc << 32;
    } else {
        entry->name[0] = 0;
    }
    entry->begun_ns = call->begun_ns;
    entry->checksum = mix(crcs, call->begun_ns);
}

void kf_record_begin(kf_recorder *r, kf_recorded_call *call) {
    call->begun_ns = call->agreed_ns = read_clock(r);
    call->older = r->newest;
    call->newer = NULL;
    if (!r->oldest) write_beginning(&r->track->oldest, call);
    *(r->oldest ? &r->newest->newer : &r->oldest) = call;
    r->newest = call;
    atomic_thread_fence(memory_order_release);
    r->track->begun++;
    r->track->open++;
}

void kf_record_end(kf_recorder *r, kf_recorded_call *call, int state) {
    kf_journal_track *track = r->track;
    kf_journal_entry *entry = &r->ring[track->ended & r->ring_mask];
    uint64_t now = read_clock(r);
    write_beginning(entry, call);
    entry->agreed_ns = call->agreed_ns;
    entry->ended_ns = now;
    entry->rank = track->rank;
    entry->state = state;
    uint64_t timed = mix(mix(entry->checksum, entry->agreed_ns), now);
    entry->checksum = mix(mix(mix(timed, (uint32_t)entry->rank), (uint32_t)state), track->ended);
    kf_journal_entry *trace = __atomic_load_n(&r->trace, __ATOMIC_ACQUIRE);
    if (trace) trace[track->ended % KF_TRACE_ENTRIES] = *entry;
    /* A reader takes only the entries that `ended` counts. */
    atomic_thread_fence(memory_order_release);
    track->ended++;
    track->open--;
    track->busy_ns += now - call->begun_ns;
    track->waited_ns += call->agreed_ns - call->begun_ns;
    track->bytes += call->bytes;
    *(call->older ? &call->older->newer : &r->oldest) = call->newer;
    *(call->newer ? &call->newer->older : &r->newest) = call->older;
    if (!call->older && r->oldest) write_beginning(&track->oldest, r->oldest);
}
