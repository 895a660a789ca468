#include "agreement/ballot.h"

#include <string.h>

#include "kernels/copy.h"
#include "reduce.h"

_Static_assert(MAX_BALLOT_BYTES <= KF_SLOT_BYTES, "a ballot must fit in a board slot");

uint32_t write_payload(void *target, const kf_inline_payload *payload, const void *input) {
    if (!payload->send.count) return 0;
    uint64_t size = kf_type_size(payload->type);
    if (payload->send.count < payload->count) memset(target, 0, payload->count * size);
    copy_payload((char *)target + payload->send.offset * size, input, payload->send.count * size);
    return (uint32_t)(payload->count * size);
}

void ballot_copy_without_payload(ballot *into, const ballot_view *from) {
    *into = from->header;
    into->payload_bytes = 0;
    memcpy(ballot_entries(into), view_entries(from), into->entry_count * sizeof(ballot_entry));
}

void ballot_resize_payload(ballot *b, uint32_t payload_bytes) {
    const ballot_entry *entries = ballot_entries(b);
    b->payload_bytes = payload_bytes;
    memmove(ballot_entries(b), entries, b->entry_count * sizeof *entries);
}

static ballot_entry merge_entries(ballot_entry first, ballot_entry second) {
    first.offers &= second.offers;
    if (first.mismatched_rank < 0)
        first.mismatched_rank =
            first.digest != second.digest ? second.rank : second.mismatched_rank;
    return first;
}

void ballot_intersect(ballot *into, const ballot_view *other, int other_first) {
    ballot_entry *ours = ballot_entries(into);
    const ballot_entry *theirs = view_entries(other);
    uint32_t kept = 0;
    for (uint32_t i = 0, j = 0; i < into->entry_count && j < other->header.entry_count;) {
        if (ours[i].key < theirs[j].key) {
            i++;
        } else if (ours[i].key > theirs[j].key) {
            j++;
        } else {
            ours[kept++] =
                other_first ? merge_entries(theirs[j], ours[i]) : merge_entries(ours[i], theirs[j]);
            i++, j++;
        }
    }
    into->entry_count = kept;
}

void ballot_merge(ballot *into, const ballot *other, int other_first,
                  const kf_inline_payload *payload) {
    ballot_intersect(into, &(ballot_view){*other, ballot_payload(other)}, other_first);
    if (!payloads_match(into, other)) {
        into->payload_key = 0;
        ballot_resize_payload(into, 0);
    } else if (other->payload_bytes && !into->payload_bytes) {
        ballot_resize_payload(into, other->payload_bytes);
        memcpy(ballot_payload(into), ballot_payload(other), other->payload_bytes);
    } else if (other->payload_bytes) {
        int type = kf_partial_type(payload->type);
        kf_operand operands[2];
        operands[other_first] = (kf_operand){ballot_payload(into), type};
        operands[!other_first] = (kf_operand){ballot_payload(other), type};
        kf_reduce(ballot_payload(into), type, operands, 2, payload->count, payload->op, 1);
    }
}
