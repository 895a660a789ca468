/* Matches calls across ranks: lists ours on a ballot, and queues those that every rank listed.
 *
 * A round costs as much as its ballots are long, and may agree on only one call. So a ballot lists
 * only the oldest calls, unless the rounds have shown that ranks make theirs in other orders. */
#include <string.h>

#include "engine/state.h"

#define SHORT_BALLOT 256

static int by_key(const void *a, const void *b) {
    uint64_t first = (*(call *const *)a)->public.key, second = (*(call *const *)b)->public.key;
    return (first > second) - (first < second);
}

static int by_position(const void *a, const void *b) {
    return (int)(*(call *const *)a)->position - (int)(*(call *const *)b)->position;
}

/* The place in `sorted` that has this key, or should. */
static keyed_call *find_key(driver_state *d, uint64_t key) {
    uint32_t low = 0, high = d->proposed_count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (d->sorted[middle].key < key) low = middle + 1;
        else high = middle;
    }
    return &d->sorted[low];
}

static int has_room(const driver_state *d, const call *c) {
    return d->proposed_count < MAX_ENTRIES && (!c->is_unnamed || d->unnamed_count < UNNAMED_WINDOW);
}

void add_proposed(driver_state *d, call *c) {
    if (!has_room(d, c)) {
        queue_push(&d->backlog, c);
        return;
    }
    keyed_call *place = find_key(d, c->public.key), *end = &d->sorted[d->proposed_count++];
    if (place < end) memmove(place + 1, place, (size_t)(end - place) * sizeof *place);
    *place = (keyed_call){c->public.key, c};
    queue_push(&d->proposed, c);
    d->unnamed_count += (uint32_t)c->is_unnamed;
    d->has_new_calls = 1;
}

/* Takes `count` agreed calls out of `proposed`, and fills their places from the backlog. */
static void remove_agreed(driver_state *d, uint32_t count) {
    call **link = &d->proposed.head, *kept = NULL;
    for (; count; count--) {
        while ((*link)->phase == PROPOSED) link = &(kept = *link)->next;
        call *c = *link;
        if (!(*link = c->next)) d->proposed.tail = kept;
        keyed_call *place = find_key(d, c->public.key), *last = &d->sorted[--d->proposed_count];
        if (place < last) memmove(place, place + 1, (size_t)(last - place) * sizeof *place);
        d->unnamed_count -= (uint32_t)c->is_unnamed;
    }
    while (d->backlog.head && has_room(d, d->backlog.head)) add_proposed(d, queue_pop(&d->backlog));
}

static void list_proposed_calls(driver_state *d) {
    d->has_new_calls = 0;
    d->has_unlisted = !d->lists_all && d->proposed_count > SHORT_BALLOT;
    d->listed_count = d->has_unlisted ? SHORT_BALLOT : d->proposed_count;
    call *c = d->proposed.head;
    for (uint32_t i = 0; i < d->listed_count; i++, c = c->next) {
        c->position = i;
        d->listed[i] = d->has_unlisted ? c : d->sorted[i].call;
    }
    if (d->has_unlisted) qsort(d->listed, SHORT_BALLOT, sizeof *d->listed, by_key);
}

/* The oldest call's payload goes along, if it is small and in host memory. */
void propose_calls(kf_engine *e) {
    driver_state *d = &e->driver;
    const kf_call *oldest = &d->proposed.head->public;
    const kf_inline_payload *payload = &oldest->program->inline_payload;
    if (!payload->count || oldest->gpu) payload = NULL;
    list_proposed_calls(d);
    ballot *b = round_open_ballot(&d->round, oldest, payload);
    ballot_entry *entries = ballot_entries(b);
    for (uint32_t i = 0; i < d->listed_count; i++) {
        const call *c = d->listed[i];
        entries[i] = (ballot_entry){
            .key = c->public.key,
            .digest = c->public.program->digest,
            .position = c->position,
            .offers = own_offers(c),
            .rank = e->setup.rank,
            .mismatched_rank = -1,
        };
    }
    b->entry_count = d->listed_count;
    round_begin(&d->round);
}

static int is_rank(kf_engine *e, int rank) { return (unsigned)rank < (unsigned)e->setup.size; }

/* Whether merging our entry for the call with others could have given this one. */
static int is_possible(kf_engine *e, const call *c, const ballot_entry *entry) {
    if (entry->position >= MAX_ENTRIES) return 0;
    if (entry->mismatched_rank != -1)
        return is_rank(e, entry->rank) && is_rank(e, entry->mismatched_rank) &&
               entry->rank != entry->mismatched_rank;
    return entry->digest == c->public.program->digest && !(entry->offers & ~own_offers(c));
}

outcome accept_agreement(kf_engine *e) {
    driver_state *d = &e->driver;
    const ballot *result = d->round.ours;
    const ballot_entry *entries = ballot_entries(result);
    uint32_t count = 0, needed_all = 0;
    for (uint32_t i = 0; i < d->listed_count && count < result->entry_count; i++) {
        call *c = d->listed[i];
        const ballot_entry *entry = &entries[count];
        if (c->public.key != entry->key) continue;
        if (!is_possible(e, c, entry)) break;
        c->phase = entry->mismatched_rank >= 0         ? MISMATCHED
                   : entry->key == result->payload_key ? COMPUTED
                                                       : AGREED;
        needed_all |= c->position >= SHORT_BALLOT;
        c->position = entry->position;
        c->offers = entry->offers;
        c->public.ranks[0] = entry->rank;
        c->public.ranks[1] = entry->mismatched_rank;
        atomic_store_explicit(&c->is_agreed, 1, memory_order_relaxed);
        if (e->setup.recorder && e->setup.recorder->is_precise) c->record.agreed_ns = now_ns();
        d->listed[count++] = c;
    }
    /* A payload that came through has been written to the oldest call's output. */
    if (count < result->entry_count || (result->payload_key && d->proposed.head->phase != COMPUTED))
        return report_garbled(&e->control, -1);
    d->has_new_calls |= d->has_unlisted;
    d->lists_all = !count || needed_all;
    remove_agreed(d, count);
    if (count > 1) qsort(d->listed, count, sizeof *d->listed, by_position);
    if (count) d->listed[0]->is_first_agreed = 1;
    for (uint32_t i = 0; i < count; i++) queue_push(&d->agreed, d->listed[i]);
    return MOVED;
}
