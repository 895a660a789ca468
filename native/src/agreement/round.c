#include "agreement/round.h"

#include <string.h>

static int is_aside(const round_state *r) { return r->payload == &r->aside; }

int round_is_pending(round_state *r) {
    if (has_board(r) && board_someone_is_ahead(r->board)) return 1;
    for (int i = 0; i < r->hop_count; i++)
        if (lane_has_input(r->lanes, r->hops[i].peer)) return 1;
    return 0;
}

static const void *own_input(const round_state *r) {
    return is_aside(r) ? r->aside_input : r->call->input;
}

ballot *round_open_ballot(round_state *r, const kf_call *call, const kf_inline_payload *payload) {
    ballot *b = has_board(r) ? (ballot *)board_next_slot(r->board) : r->theirs;
    r->call = call;
    r->payload = payload;
    /* The header comes last: peers poll its cache line, and would take it from us meanwhile. */
    uint32_t payload_bytes = payload ? write_payload(ballot_payload(b), payload, own_input(r)) : 0;
    *b = (ballot){.payload_bytes = payload_bytes};
    if (payload) {
        b->payload_key = call->key;
        b->payload_digest = is_aside(r) ? 0 : call->program->digest;
    }
    return b;
}

void round_begin_aside(round_state *r, const kf_call *call, const kf_inline_payload *payload,
                       const void *input, void *output) {
    r->aside = *payload;
    r->aside_input = input;
    r->aside_output = output;
    round_open_ballot(r, call, &r->aside);
    round_begin(r);
}

void round_begin_explanation(round_state *r, kf_call *call, int rank) {
    uint64_t count = 2 * KF_DESCRIPTION_BYTES;
    if (!(call->descriptions = malloc(count))) {
        report_fault(r->control, KF_SYSTEM_FAULT, -1, ENOMEM);
        return;
    }
    kf_inline_payload payload = {
        .count = count, .type = KF_UINT8, .op = KF_MAX, .divisor = 1, .receive = {0, count}};
    for (uint64_t side = 0; side < 2; side++)
        if (call->ranks[side] == rank)
            payload.send = (kf_span){side * KF_DESCRIPTION_BYTES, KF_DESCRIPTION_BYTES};
    round_begin_aside(r, call, &payload, call->program->description, call->descriptions);
}

/* Reduces this rank's span of the payloads in `r->operands` into the call's output. */
static void reduce_into_output(round_state *r, int operand_count) {
    const kf_inline_payload *payload = r->payload;
    if (!payload->receive.count) return;
    for (int i = 0; payload->receive.offset && i < operand_count; i++)
        r->operands[i].data = (const char *)r->operands[i].data +
                              payload->receive.offset * kf_type_size(r->operands[i].type);
    void *output = is_aside(r) ? r->aside_output : r->call->output;
    kf_reduce(output, payload->type, r->operands, operand_count, payload->receive.count,
              payload->op, payload->divisor);
}

static const ballot *member_ballot(round_state *r, int member) {
    return has_board(r) ? (const ballot *)board_slot(r->board, member) : r->theirs;
}

/* Our own is best read from the input: the slot's cache lines are on their way to other cores. */
static const void *payload_of(round_state *r, int member, const ballot_view *b) {
    int is_input = member == r->board->self && r->payload->send.count == r->payload->count;
    return is_input ? own_input(r) : b->payload;
}

/* Merges the host's entries into `ours`. Returns how many payloads it put in `r->operands`, or -1
 * for a garbled ballot. */
static int merge_members(round_state *r) {
    int payloads = 0;
    for (int member = 0; member < r->board->member_count; member++) {
        ballot_view b = view_ballot(member_ballot(r, member));
        if (!ballot_fits(&b.header)) return -1;
        if (member) ballot_intersect(r->ours, &b, 0);
        else ballot_copy_without_payload(r->ours, &b);
        if (!r->payload || !payloads_match(r->ours, &b.header)) r->ours->payload_key = 0;
        else if (b.header.payload_bytes)
            r->operands[payloads++] = (kf_operand){payload_of(r, member, &b), r->payload->type};
    }
    return r->ours->payload_key ? payloads : 0;
}

/* The size of a payload that travels between hosts. */
static uint32_t partial_bytes(const kf_inline_payload *payload) {
    return (uint32_t)(payload->count * kf_type_size(kf_partial_type(payload->type)));
}

static void swap_ballots(round_state *r) {
    ballot *theirs = r->theirs;
    r->theirs = r->ours;
    r->ours = theirs;
}

static outcome gather(round_state *r) {
    if (has_board(r) && !board_all_published(r->board)) return BLOCKED;
    if (r->board->self && r->spans_hosts) {
        board_publish(r->board);
        r->phase = BROADCASTING;
        return MOVED;
    }
    r->hop = 0;
    r->sent = r->received = 0;
    if (!has_board(r) && r->spans_hosts &&
        (!r->payload || r->payload->type == kf_partial_type(r->payload->type))) {
        swap_ballots(r); /* `theirs` holds our own ballot, already fit for the wire */
        r->phase = HOPPING;
        return MOVED;
    }
    int payloads = merge_members(r);
    if (payloads < 0) return report_garbled(r->control, -1);
    if (!r->spans_hosts) {
        if (payloads) reduce_into_output(r, payloads);
        else if (r->ours->payload_key) return report_garbled(r->control, -1);
        if (payloads == 2 && r->board->member_count == 2) board_swap_cells(r->board);
        return FINISHED;
    }
    if (payloads) {
        int type = kf_partial_type(r->payload->type);
        ballot_resize_payload(r->ours, partial_bytes(r->payload));
        kf_reduce(ballot_payload(r->ours), type, r->operands, payloads, r->payload->count,
                  r->payload->op, 1);
    }
    r->phase = HOPPING;
    return MOVED;
}

static inline outcome deliver_result(round_state *r, const ballot *result, const char *data) {
    const kf_inline_payload *payload = r->payload;
    if (!result->payload_key) return FINISHED;
    if (!payload || result->payload_bytes != partial_bytes(payload))
        return report_garbled(r->control, -1);
    r->operands[0] = (kf_operand){data, kf_partial_type(payload->type)};
    reduce_into_output(r, 1);
    return FINISHED;
}

static outcome send_ballot(round_state *r, const kf_hop *hop) {
    static const ballot wake_up;
    const ballot *b = hop->send == KF_SEND_WAKE_UP ? &wake_up : r->ours;
    uint64_t total = hop->send == KF_SEND_NOTHING ? 0 : ballot_bytes(b), moved = 0;
    if (r->sent < total)
        moved = lane_send(r->lanes, hop->peer, (const char *)b + r->sent, total - r->sent);
    r->sent += moved;
    return r->sent == total ? FINISHED : moved ? MOVED : BLOCKED;
}

static outcome receive_ballot(round_state *r, const kf_hop *hop) {
    if (hop->receive == KF_RECEIVE_NOTHING) return FINISHED;
    for (outcome result = BLOCKED;; result = MOVED) {
        int has_header = r->received >= sizeof(ballot);
        if (has_header && !ballot_fits(r->theirs)) return report_garbled(r->control, hop->peer);
        uint64_t total = has_header ? ballot_bytes(r->theirs) : sizeof(ballot);
        if (r->received == total) return FINISHED;
        uint64_t moved =
            lane_receive(r->lanes, hop->peer, (char *)r->theirs + r->received, total - r->received);
        if (!moved) return result;
        r->received += moved;
    }
}

static outcome advance_hop(round_state *r) {
    const kf_hop *hop = &r->hops[r->hop];
    outcome sending = send_ballot(r, hop), receiving = receive_ballot(r, hop);
    if (sending != FINISHED || receiving != FINISHED)
        return sending == MOVED || receiving == MOVED ? MOVED : BLOCKED;
    if (hop->receive == KF_RECEIVE_RESULT) {
        swap_ballots(r);
    } else if (hop->receive == KF_MERGE_BEFORE || hop->receive == KF_MERGE_AFTER) {
        uint32_t bytes = r->theirs->payload_bytes;
        if (bytes && payloads_match(r->ours, r->theirs) && bytes != partial_bytes(r->payload))
            return report_garbled(r->control, hop->peer);
        ballot_merge(r->ours, r->theirs, hop->receive == KF_MERGE_BEFORE, r->payload);
    }
    r->sent = r->received = 0;
    if (++r->hop < r->hop_count) return MOVED;
    if (!has_board(r)) return deliver_result(r, r->ours, ballot_payload(r->ours));
    memcpy(board_next_slot(r->board), r->ours, ballot_bytes(r->ours));
    board_publish(r->board);
    r->phase = BROADCASTING;
    return MOVED;
}

static outcome receive_broadcast(round_state *r) {
    if (!board_all_published(r->board)) return BLOCKED;
    ballot_view result = view_ballot(member_ballot(r, 0));
    if (!ballot_fits(&result.header)) return report_garbled(r->control, -1);
    ballot_copy_without_payload(r->ours, &result);
    return deliver_result(r, &result.header, result.payload);
}

outcome round_advance(round_state *r) {
    round_phase phase = r->phase;
    outcome result = phase == GATHERING ? gather(r)
                     : phase == HOPPING ? advance_hop(r)
                                        : receive_broadcast(r);
    if (result == FINISHED) r->phase = NO_ROUND;
    return result;
}
