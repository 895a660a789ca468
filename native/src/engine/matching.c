/* Matches calls across ranks: lists ours on a ballot, and queues those that every rank listed. */
#include "engine/state.h"

static int by_key(const void *a, const void *b) {
    uint64_t first = (*(call *const *)a)->public.key, second = (*(call *const *)b)->public.key;
    return (first > second) - (first < second);
}

static int by_position(const void *a, const void *b) {
    return (int)(*(call *const *)a)->position - (int)(*(call *const *)b)->position;
}

static void list_proposed_calls(driver_state *d) {
    uint32_t count = 0, unnamed = 0;
    d->has_new_calls = d->has_unlisted = 0;
    for (call *c = d->proposed.head; c; c = c->next) {
        if (count == MAX_ENTRIES || (c->is_unnamed && ++unnamed > UNNAMED_WINDOW)) {
            d->has_unlisted = 1;
            continue;
        }
        c->position = count;
        d->listed[count++] = c;
    }
    if (count > 1) qsort(d->listed, count, sizeof *d->listed, by_key);
    d->listed_count = count;
}

/* The oldest call's payload goes along, if it is small and in host memory. */
void propose_calls(kf_engine *e) {
    driver_state *d = &e->driver;
    const kf_call *oldest = &d->proposed.head->public;
    const kf_inline_payload *payload = &oldest->program->inline_payload;
    if (!payload->count || (oldest->mirror && kf_mirror_loaded(oldest->mirror, UINT64_MAX) != 1))
        payload = NULL;
    list_proposed_calls(d);
    ballot *b = round_open_ballot(&d->round, oldest, payload);
    ballot_entry *entries = ballot_entries(b);
    for (uint32_t i = 0; i < d->listed_count; i++) {
        const call *c = d->listed[i];
        entries[i] = (ballot_entry){
            .key = c->public.key,
            .digest = c->public.program->digest,
            .position = c->position,
            .in_arenas = is_in_arena(c),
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
    return entry->digest == c->public.program->digest && (!entry->in_arenas || is_in_arena(c));
}

outcome accept_agreement(kf_engine *e) {
    driver_state *d = &e->driver;
    const ballot *result = d->round.ours;
    const ballot_entry *entries = ballot_entries(result);
    uint32_t count = 0;
    for (uint32_t i = 0; i < d->listed_count && count < result->entry_count; i++) {
        call *c = d->listed[i];
        const ballot_entry *entry = &entries[count];
        if (c->public.key != entry->key) continue;
        if (!is_possible(e, c, entry)) break;
        c->phase = entry->mismatched_rank >= 0         ? MISMATCHED
                   : entry->key == result->payload_key ? COMPUTED
                                                       : AGREED;
        c->position = entry->position;
        c->is_direct = (int)entry->in_arenas;
        c->public.ranks[0] = entry->rank;
        c->public.ranks[1] = entry->mismatched_rank;
        atomic_store_explicit(&c->is_agreed, 1, memory_order_relaxed);
        if (e->setup.recorder && e->setup.recorder->is_precise) c->record.agreed_ns = now_ns();
        d->listed[count++] = c;
    }
    /* A payload that came through has been written to the oldest call's output. */
    if (count < result->entry_count || (result->payload_key && d->proposed.head->phase != COMPUTED))
        return report_garbled(&e->control, -1);
    if (!count) return MOVED;
    call_queue proposed = d->proposed;
    d->proposed.head = NULL;
    for (call *c; (c = queue_pop(&proposed));)
        if (c->phase == PROPOSED) queue_push(&d->proposed, c);
    d->has_new_calls |= d->has_unlisted;
    if (count > 1) qsort(d->listed, count, sizeof *d->listed, by_position);
    for (uint32_t i = 0; i < count; i++) queue_push(&d->agreed, d->listed[i]);
    return MOVED;
}
