/* A ballot lists the calls that some set of ranks have all submitted. Merging two keeps what both
 * list, so merging everyone's gives the calls that can run. Ballots do no I/O.
 *
 * Layout: header, the inline payload padded to 8 bytes, then entries in order of key. Integers are
 * in the host's byte order, between hosts too. */
#pragma once
#include "engine.h"

/* Unnamed calls match in order, so listing the oldest few is enough. */
#define UNNAMED_WINDOW 256
#define MAX_ENTRIES (KF_MAX_KEYED_CALLS + UNNAMED_WINDOW)

/* Faster ways to run a call, which a rank offers if its arrays allow. */
enum { OFFERS_ARENA = 1, OFFERS_NCCL = 2 };

typedef struct {
    uint64_t key, digest;
    uint32_t position;       /* in `rank`'s queue; agreed calls run in this order */
    uint32_t offers;         /* those that every rank makes */
    int32_t rank;            /* whose digest this is */
    int32_t mismatched_rank; /* a rank with another digest, or -1 */
} ballot_entry;

typedef struct {
    uint64_t payload_key, payload_digest; /* of the call whose payload it is; key 0 if none */
    uint32_t payload_bytes, entry_count;
} ballot;

#define MAX_BALLOT_BYTES (sizeof(ballot) + KF_MAX_INLINE_BYTES + MAX_ENTRIES * sizeof(ballot_entry))

static inline uint32_t padded(uint32_t bytes) { return (bytes + 7u) & ~7u; }

static inline char *ballot_payload(const ballot *b) { return (char *)(b + 1); }

static inline ballot_entry *ballot_entries(const ballot *b) {
    return (ballot_entry *)(ballot_payload(b) + padded(b->payload_bytes));
}

static inline uint64_t ballot_bytes(const ballot *b) {
    return (uint64_t)((char *)(ballot_entries(b) + b->entry_count) - (char *)b);
}

/* Others can write to the board at any time, so a header is copied before it is checked or used. */
typedef struct {
    ballot header;
    const char *payload;
} ballot_view;

static inline ballot_view view_ballot(const ballot *b) {
    return (ballot_view){*(const volatile ballot *)b, ballot_payload(b)};
}

static inline const ballot_entry *view_entries(const ballot_view *view) {
    return (const ballot_entry *)(view->payload + padded(view->header.payload_bytes));
}

static inline int ballot_fits(const ballot *b) {
    return b->payload_bytes <= KF_MAX_INLINE_BYTES && b->entry_count <= MAX_ENTRIES;
}

static inline int payloads_match(const ballot *a, const ballot *b) {
    return a->payload_key && a->payload_key == b->payload_key &&
           a->payload_digest == b->payload_digest;
}

/* Writes this rank's operand, and returns its size: 0 if the rank sends nothing. */
uint32_t write_payload(void *target, const kf_inline_payload *payload, const void *input);

void ballot_copy_without_payload(ballot *into, const ballot_view *from);

/* Moves the entries to make room for a payload of another size. */
void ballot_resize_payload(ballot *b, uint32_t payload_bytes);

/* Keeps in `into` the entries that `other` has too. The earlier of the two decides their order. */
void ballot_intersect(ballot *into, const ballot_view *other, int other_first);

/* Intersects, and combines payloads in their partial type, or drops them if they differ. */
void ballot_merge(ballot *into, const ballot *other, int other_first,
                  const kf_inline_payload *payload);
