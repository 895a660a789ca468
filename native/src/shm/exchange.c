/* Runs a collective among the members of one host, through the board, a chunk at a time.
 *
 * There is a cell from each member to each other. The cell to itself holds what a member shares
 * with all. A reduced chunk goes back in the cells that its parts came in, and is read one step
 * later, so each chunk costs a single wait and each cache line moves as seldom as it can. */
#include "shm/exchange.h"

/* An output this large would only push everything else out of the cache. But streaming into
 * an array that is also an input, as a broadcast's is, was slower at every size. */
#define STREAMED_OUTPUT_BYTES (8u << 20)

typedef struct {
    exchange_state *state;
    const kf_stage *stage;
    const kf_exchange *exchange;
    stage_arrays arrays;
    int self, member_count, streams_output;
    uint64_t input_size, output_size;
} context;

static char *cell(const context *x, int from, int to, int steps_ahead) {
    return board_cell(x->state->board, from, to, x->exchange->cell_bytes, steps_ahead);
}

static kf_span sent_span(const context *x, int member, uint64_t index) {
    return chunk_of(x->exchange->send[member], x->exchange->chunk, index);
}

static kf_span received_span(const context *x, int member, uint64_t index) {
    return chunk_of(x->exchange->receive[member], x->exchange->chunk, index);
}

static void send_chunk(const context *x, uint64_t index) {
    for (int member = 0; member < x->member_count; member++) {
        kf_span span = sent_span(x, member, index);
        if (!span.count || (member == x->self) != (x->exchange->mode == KF_ALL_GATHER)) continue;
        char *target = cell(x, x->self, member, 1);
        const char *source = x->arrays.input + span.offset * x->input_size;
        uint64_t bytes = span.count * x->input_size;
        if (x->exchange->is_one_way)
            copy_for_others(&x->state->send_timing, target, source, bytes);
        else copy_payload(target, source, bytes);
    }
}

static void write_output(const context *x, kf_span span, const char *source) {
    char *target = x->arrays.output + span.offset * x->output_size;
    if (x->streams_output) copy_streaming(target, source, span.count * x->output_size);
    else if (target != source) copy_payload(target, source, span.count * x->output_size);
}

static void copy_own_chunk(const context *x, uint64_t index) {
    kf_span span = received_span(x, x->self, index);
    if (!span.count) return;
    const char *source = x->arrays.input + sent_span(x, x->self, index).offset * x->input_size;
    if (source != x->arrays.output + span.offset * x->output_size) write_output(x, span, source);
}

static void receive_chunk(const context *x, uint64_t index) {
    int mode = x->exchange->mode;
    for (int turn = 1; turn < x->member_count; turn++) {
        int member = (x->self + turn) % x->member_count;
        kf_span span = received_span(x, member, index);
        if (!span.count) continue;
        write_output(x, span,
                     mode == KF_ALL_REDUCE
                         ? cell(x, x->self, member, -1)
                         : cell(x, member, mode == KF_ALL_TO_ALL ? x->self : member, 0));
    }
}

/* Reduces `count` elements from `start` of this member's chunk. Returns where the result is. */
static const char *reduce_piece(const context *x, uint64_t index, uint64_t start, uint64_t count,
                                char *copy) {
    kf_operand *operands = x->state->operands;
    for (int member = 0; member < x->member_count; member++) {
        const char *part =
            member == x->self ? x->arrays.input + sent_span(x, member, index).offset * x->input_size
                              : cell(x, member, x->self, 0);
        operands[member] = (kf_operand){part + start * x->input_size, x->stage->input_type};
    }
    kf_span own = received_span(x, x->self, index);
    char *target = own.count ? x->arrays.output + (own.offset + start) * x->output_size
                             : x->state->root_result.data;
    reduce_and_copy(target, copy, x->stage->output_type, operands, x->member_count, count,
                    x->stage->op, x->stage->divisor);
    return target;
}

static void reduce_chunk(const context *x, uint64_t index) {
    uint64_t total = sent_span(x, x->self, index).count;
    int sends_back = x->exchange->mode == KF_ALL_REDUCE, root = x->exchange->root;
    /* A wider result would overwrite parts that have not been read. */
    int has_pieces = sends_back && x->input_size == x->output_size;
    uint64_t piece = has_pieces ? PIECE_BYTES / x->input_size : total;
    /* The member whose cell the reduction itself fills. */
    int first = !has_pieces ? x->self : root >= 0 ? root : (x->self + 1) % x->member_count;
    for (uint64_t start = 0; start < total; start += piece) {
        uint64_t count = smaller(piece, total - start), at = start * x->output_size;
        char *copy = first == x->self ? NULL : cell(x, first, x->self, 0) + at;
        const char *result = reduce_piece(x, index, start, count, copy);
        for (int member = 0; sends_back && member < x->member_count; member++)
            if (member != x->self && member != first && (root < 0 || member == root))
                copy_payload(cell(x, member, x->self, 0) + at, result, count * x->output_size);
    }
}

outcome exchange_advance(exchange_state *s, const kf_stage *stage, stage_arrays arrays,
                         const kf_call *call) {
    const kf_exchange *exchange = stage->exchange;
    if (s->has_sent && !board_all_published(s->board)) return BLOCKED;
    int moves_only = exchange->mode == KF_ALL_TO_ALL || exchange->mode == KF_ALL_GATHER;
    int sends_back = exchange->mode == KF_ALL_REDUCE;
    context x = {
        s,
        stage,
        exchange,
        arrays,
        s->board->self,
        s->board->member_count,
        moves_only && !call->program->may_run_in_place &&
            call->program->output_bytes >= STREAMED_OUTPUT_BYTES,
        kf_type_size(stage->input_type),
        kf_type_size(stage->output_type),
    };
    if (!s->has_sent) {
        if (sends_back && exchange->root >= 0 &&
            !buffer_reserve(&s->root_result, exchange->cell_bytes, s->control))
            return BLOCKED;
        if (sends_back) board_unswap_next_cells(s->board);
        send_chunk(&x, s->step);
        board_publish(s->board);
        s->has_sent = 1;
        if (moves_only) copy_own_chunk(&x, s->step);
        return MOVED;
    }
    if (moves_only) receive_chunk(&x, s->step);
    else reduce_chunk(&x, s->step);
    if (sends_back && s->step) receive_chunk(&x, s->step - 1);
    if (!sends_back) board_swap_cells(s->board);
    s->has_sent = 0;
    return ++s->step < exchange->chunks + (uint64_t)sends_back ? MOVED : FINISHED;
}
