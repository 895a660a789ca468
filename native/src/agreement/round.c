/* A round merges every rank's ballot and leaves the same result in `round.ours` on all of them.
 *
 * The members of a host gather on the board, member 0 of each host hops to the other hosts, and
 * the result spreads back over the board. The pattern depends on no call's arguments, so ranks
 * that disagree still meet. If all ballots carry a payload of the same call, it is reduced too. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "engine/state.h"

static int has_board(kf_engine *e) { return e->setup.member_count > 1; }
static int spans_hosts(kf_engine *e) { return e->setup.member_count < e->setup.size; }

/* A rank whose calls found no partner last time sits out until it, or another rank, has news. */
int round_is_wanted(kf_engine *e) {
    if (e->has_news || (has_board(e) && board_someone_is_ahead(e))) return 1;
    for (int i = 0; i < e->setup.hop_count; i++)
        if (lane_has_input(e, e->setup.hops[i].peer)) return 1;
    return 0;
}

static ballot *open_ballot(kf_engine *e, call *rider, const kf_inline_payload *ride, const void *input) {
    round_state *r = &e->round;
    ballot *b = has_board(e) ? (ballot *)board_next_slot(e) : r->theirs;
    r->rider = rider;
    r->ride = ride;
    /* The header comes last: peers poll its cache line, and would take it from us meanwhile. */
    uint32_t payload_bytes = ride ? ride_write(ballot_payload(b), ride, input) : 0;
    *b = (ballot){.payload_bytes = payload_bytes};
    if (ride) {
        b->ride_key = rider->public.key;
        b->ride_digest = rider->phase == DISPUTED ? 0 : rider->public.program->digest;
    }
    return b;
}

static void cast_ballot(kf_engine *e) {
    if (has_board(e)) board_publish(e);
    e->round.phase = GATHERING;
}

static int by_key(const void *a, const void *b) {
    uint64_t first = (*(call *const *)a)->public.key, second = (*(call *const *)b)->public.key;
    return (first > second) - (first < second);
}

static void list_proposed_calls(kf_engine *e) {
    uint32_t count = 0, unnamed = 0;
    e->has_news = e->has_unlisted = 0;
    for (call *c = e->proposed.head; c; c = c->next) {
        if (count == MAX_ENTRIES || (c->unnamed && ++unnamed > UNNAMED_WINDOW)) {
            e->has_unlisted = 1;
            continue;
        }
        c->position = count;
        e->listed[count++] = c;
    }
    if (count > 1) qsort(e->listed, count, sizeof *e->listed, by_key);
    e->listed_count = count;
}

void round_begin_agreement(kf_engine *e) {
    call *oldest = e->proposed.head;
    const kf_inline_payload *ride = &oldest->public.program->inline_payload;
    kf_mirror *mirror = oldest->public.mirror;
    if (!ride->count || (mirror && kf_mirror_loaded(mirror, UINT64_MAX) != 1)) ride = NULL;
    list_proposed_calls(e);
    ballot *b = open_ballot(e, oldest, ride, oldest->public.input);
    ballot_entry *entries = ballot_entries(b);
    for (uint32_t i = 0; i < e->listed_count; i++) {
        const call *c = e->listed[i];
        entries[i] = (ballot_entry){
            .key = c->public.key,
            .digest = c->public.program->digest,
            .position = c->position,
            .shared = is_shared(c),
            .rank = e->setup.rank,
            .dissenter = -1,
        };
    }
    b->entry_count = e->listed_count;
    cast_ballot(e);
}

/* For a small call that missed its ride. The pattern is the same, and so are the result's bits. */
void round_begin_ride(kf_engine *e, call *c) {
    open_ballot(e, c, &c->public.program->inline_payload, c->public.input);
    cast_ballot(e);
}

/* The two ranks that disagree tell everyone what they passed. */
void round_begin_explanation(kf_engine *e, call *c) {
    kf_inline_payload *ride = &e->round.explanation;
    uint64_t count = 2 * KF_DESCRIPTION_BYTES;
    if (!(c->public.descriptions = malloc(count))) {
        report_fault(e, KF_SYSTEM_FAULT, -1, ENOMEM);
        return;
    }
    *ride =
        (kf_inline_payload){.count = count, .type = KF_UINT8, .op = KF_MAX, .divisor = 1, .receive = {0, count}};
    for (uint64_t side = 0; side < 2; side++)
        if (c->public.ranks[side] == e->setup.rank)
            ride->send = (kf_span){side * KF_DESCRIPTION_BYTES, KF_DESCRIPTION_BYTES};
    open_ballot(e, c, ride, c->public.program->description);
    cast_ballot(e);
}

/* Reduces this rank's span of the payloads in `e->operands` into the rider's output. */
static void deliver(kf_engine *e, int operand_count) {
    const kf_inline_payload *ride = e->round.ride;
    call *rider = e->round.rider;
    if (!ride->receive.count) return;
    for (int i = 0; ride->receive.offset && i < operand_count; i++)
        e->operands[i].data = (const char *)e->operands[i].data +
                              ride->receive.offset * kf_type_size(e->operands[i].type);
    void *output = rider->phase == DISPUTED ? rider->public.descriptions : rider->public.output;
    kf_reduce(output, ride->type, e->operands, operand_count, ride->receive.count, ride->op,
              ride->divisor);
}

static const ballot *member_ballot(kf_engine *e, int member) {
    return has_board(e) ? (const ballot *)board_slot(e, member) : e->round.theirs;
}

/* Our own is best read from the input: the slot's cache lines are on their way to other cores. */
static const void *payload_of(kf_engine *e, int member, const ballot_view *b) {
    const round_state *r = &e->round;
    int is_input = member == e->setup.member && r->ride->send.count == r->ride->count;
    return is_input ? r->rider->public.input : b->payload;
}

/* Merges the host's entries into `ours`. Returns how many payloads it put in `e->operands`, or -1
 * for a garbled ballot. */
static int merge_members(kf_engine *e) {
    round_state *r = &e->round;
    int payloads = 0;
    for (int member = 0; member < e->setup.member_count; member++) {
        ballot_view b = view_ballot(member_ballot(e, member));
        if (!ballot_fits(&b.header)) return -1;
        if (member) ballot_intersect(r->ours, &b, 0);
        else ballot_copy_without_payload(r->ours, &b);
        if (!r->ride || !ballots_ride_together(r->ours, &b.header)) r->ours->ride_key = 0;
        else if (b.header.payload_bytes)
            e->operands[payloads++] = (kf_operand){payload_of(e, member, &b), r->ride->type};
    }
    return r->ours->ride_key ? payloads : 0;
}

/* The size of a payload that travels between hosts. */
static uint32_t partial_bytes(const kf_inline_payload *ride) {
    return (uint32_t)(ride->count * kf_type_size(kf_partial_type(ride->type)));
}

static void adopt_theirs(round_state *r) {
    ballot *adopted = r->theirs;
    r->theirs = r->ours;
    r->ours = adopted;
}

static outcome gather(kf_engine *e) {
    round_state *r = &e->round;
    if (has_board(e) && !board_all_published(e)) return BLOCKED;
    if (e->setup.member && spans_hosts(e)) {
        board_publish(e);
        r->phase = SPREADING;
        return MOVED;
    }
    r->hop = 0;
    r->sent = r->received = 0;
    if (!has_board(e) && spans_hosts(e) &&
        (!r->ride || r->ride->type == kf_partial_type(r->ride->type))) {
        adopt_theirs(r); /* which holds our own ballot, already fit for the wire */
        r->phase = HOPPING;
        return MOVED;
    }
    int payloads = merge_members(e);
    if (payloads < 0) return report_garbled(e, -1);
    if (!spans_hosts(e)) {
        if (payloads) deliver(e, payloads);
        else if (r->ours->ride_key) return report_garbled(e, -1);
        if (payloads == 2 && e->setup.member_count == 2) board_turn_cells(e);
        return FINISHED;
    }
    if (payloads) {
        int type = kf_partial_type(r->ride->type);
        ballot_resize_payload(r->ours, partial_bytes(r->ride));
        kf_reduce(ballot_payload(r->ours), type, e->operands, payloads, r->ride->count, r->ride->op,
                  1);
    }
    r->phase = HOPPING;
    return MOVED;
}

static outcome conclude(kf_engine *e, const ballot *result, const char *payload) {
    const kf_inline_payload *ride = e->round.ride;
    if (!result->ride_key) return FINISHED;
    if (!ride || result->payload_bytes != partial_bytes(ride)) return report_garbled(e, -1);
    e->operands[0] = (kf_operand){payload, kf_partial_type(ride->type)};
    deliver(e, 1);
    return FINISHED;
}

static outcome send_ballot(kf_engine *e, const kf_hop *hop) {
    static const ballot poke;
    round_state *r = &e->round;
    const ballot *b = hop->send == KF_SEND_WAKE_UP ? &poke : r->ours;
    uint64_t total = hop->send == KF_SEND_NOTHING ? 0 : ballot_bytes(b), moved = 0;
    if (r->sent < total)
        moved = lane_send(e, hop->peer, (const char *)b + r->sent, total - r->sent);
    r->sent += moved;
    return r->sent == total ? FINISHED : moved ? MOVED : BLOCKED;
}

static outcome receive_ballot(kf_engine *e, const kf_hop *hop) {
    round_state *r = &e->round;
    if (hop->receive == KF_RECEIVE_NOTHING) return FINISHED;
    for (outcome result = BLOCKED;; result = MOVED) {
        int has_header = r->received >= sizeof(ballot);
        if (has_header && !ballot_fits(r->theirs)) return report_garbled(e, hop->peer);
        uint64_t total = has_header ? ballot_bytes(r->theirs) : sizeof(ballot);
        if (r->received == total) return FINISHED;
        uint64_t moved =
            lane_receive(e, hop->peer, (char *)r->theirs + r->received, total - r->received);
        if (!moved) return result;
        r->received += moved;
    }
}

static outcome hop(kf_engine *e) {
    round_state *r = &e->round;
    const kf_hop *hop = &e->setup.hops[r->hop];
    outcome sending = send_ballot(e, hop), receiving = receive_ballot(e, hop);
    if (sending != FINISHED || receiving != FINISHED)
        return sending == MOVED || receiving == MOVED ? MOVED : BLOCKED;
    if (hop->receive == KF_RECEIVE_RESULT) {
        adopt_theirs(r);
    } else if (hop->receive == KF_MERGE_BEFORE || hop->receive == KF_MERGE_AFTER) {
        uint32_t bytes = r->theirs->payload_bytes;
        if (bytes && ballots_ride_together(r->ours, r->theirs) && bytes != partial_bytes(r->ride))
            return report_garbled(e, hop->peer);
        ballot_merge(r->ours, r->theirs, hop->receive == KF_MERGE_BEFORE, r->ride);
    }
    r->sent = r->received = 0;
    if (++r->hop < e->setup.hop_count) return MOVED;
    if (!has_board(e)) return conclude(e, r->ours, ballot_payload(r->ours));
    memcpy(board_next_slot(e), r->ours, ballot_bytes(r->ours));
    board_publish(e);
    r->phase = SPREADING;
    return MOVED;
}

static outcome spread(kf_engine *e) {
    if (!board_all_published(e)) return BLOCKED;
    ballot_view result = view_ballot(member_ballot(e, 0));
    if (!ballot_fits(&result.header)) return report_garbled(e, -1);
    ballot_copy_without_payload(e->round.ours, &result);
    return conclude(e, &result.header, result.payload);
}

outcome round_advance(kf_engine *e) {
    round_phase phase = e->round.phase;
    outcome result = phase == GATHERING ? gather(e) : phase == HOPPING ? hop(e) : spread(e);
    if (result == FINISHED) e->round.phase = NO_ROUND;
    return result;
}
