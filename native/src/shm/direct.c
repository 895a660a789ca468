/* All-reduces arrays that live in arenas. Each member reads its slice of every input, and writes
 * the result into every output, so each byte is read and written once.
 *
 * The first step tells where the arrays are, and the second that a member has finished. Sums have
 * the same order as on the board.
 *
 * A member that freezes may go on writing long after the call has failed. So whoever gives up
 * swaps its output's pages for private ones. That must spare the data around the output, so the
 * first and the last page's worth of results go through the board. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "shm/exchange.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)

typedef struct {
    uint64_t input, output, end;
} array_offsets;

static outcome map_arena(exchange_state *s, int member, uint64_t bytes) {
    arena_view *view = &s->views[member];
    if (view->bytes >= bytes) return MOVED;
    struct stat file;
    if (fstat(s->arenas[member], &file) || (uint64_t)file.st_size < bytes)
        return report_garbled(s->control, -1);
    void *base = view->base ? mremap(view->base, view->bytes, bytes, MREMAP_MAYMOVE)
                            : mmap(NULL, bytes, READ_WRITE, MAP_SHARED, s->arenas[member], 0);
    if (base == MAP_FAILED) return report_fault(s->control, KF_SYSTEM_FAULT, -1, errno);
    madvise(base, bytes, MADV_DONTFORK);
    *view = (arena_view){.base = base, .bytes = bytes};
    return MOVED;
}

static uint64_t offset_of(const kf_shared_array *array, const char *address) {
    return array->offset + (uint64_t)(address - array->address);
}

static void write_offsets(exchange_state *s, const kf_stage *stage, const kf_call *c) {
    uint64_t input = offset_of(c->shared_input, c->input);
    uint64_t output = offset_of(c->shared_output, c->output);
    *(array_offsets *)board_next_slot(s->board) = (array_offsets){
        .input = input + stage->input_offset_bytes,
        .output = output + stage->output_offset_bytes,
        .end = (input > output ? input : output) + c->program->input_bytes,
    };
}

static int lies_before(uint64_t end, uint64_t start, uint64_t bytes) {
    return start <= end && bytes <= end - start;
}

/* `bytes` is what remains of each array from the start of the stage. */
static outcome find_arrays(exchange_state *s, stage_arrays own, uint64_t bytes) {
    for (int member = 0; member < s->board->member_count; member++) {
        arena_view *view = &s->views[member];
        if (member == s->board->self) {
            view->input = own.input, view->output = own.output;
            continue;
        }
        array_offsets where = *(const volatile array_offsets *)board_slot(s->board, member);
        if (!lies_before(where.end, where.input, bytes) ||
            !lies_before(where.end, where.output, bytes))
            return report_garbled(s->control, -1);
        if (map_arena(s, member, where.end) == BLOCKED) return BLOCKED;
        view->input = view->base + where.input;
        view->output = view->base + where.output;
    }
    return MOVED;
}

/* A stage's bytes: a head and a tail of up to a page each, and the middle, which others write. */
typedef struct {
    kf_span head, middle, tail;
} stage_parts;

static stage_parts parts_of(const exchange_state *s, const kf_stage *stage) {
    kf_span last = stage->exchange->send[s->board->member_count - 1];
    uint64_t bytes = (last.offset + last.count) * kf_type_size(stage->input_type);
    uint64_t page = (uint64_t)getpagesize();
    uint64_t head = smaller(page, bytes), tail = smaller(page, bytes - head);
    return (stage_parts){{0, head}, {head, bytes - head - tail}, {bytes - tail, tail}};
}

static void reduce_bytes(exchange_state *s, const kf_stage *stage, kf_span span, char *target,
                         char *copy) {
    for (int member = 0; member < s->board->member_count; member++)
        s->operands[member] = (kf_operand){s->views[member].input + span.offset, stage->input_type};
    reduce_and_copy(target, copy, stage->output_type, s->operands, s->board->member_count,
                    span.count / kf_type_size(stage->input_type), stage->op, stage->divisor);
}

/* Returns whether any of this member's slice is left. */
static int reduce_chunk(exchange_state *s, const kf_stage *stage, kf_span middle, uint64_t index) {
    int self = s->board->self, members = s->board->member_count;
    uint64_t slice_bytes = (middle.count / (uint64_t)members / LINE_PAIR + 1) * LINE_PAIR;
    uint64_t chunk_bytes = stage->exchange->chunk * kf_type_size(stage->input_type);
    kf_span slice = chunk_of(middle, slice_bytes, (uint64_t)self);
    kf_span chunk = chunk_of(slice, chunk_bytes, index), piece;
    for (uint64_t i = 0; (piece = chunk_of(chunk, PIECE_BYTES, i)).count; i++) {
        char *result = s->views[self].output + piece.offset;
        reduce_bytes(s, stage, piece, result, s->views[(self + 1) % members].output + piece.offset);
        for (int turn = 2; turn < members; turn++)
            copy_payload(s->views[(self + turn) % members].output + piece.offset, result,
                         piece.count);
    }
    return (index + 1) * chunk_bytes < slice.count;
}

outcome direct_advance(exchange_state *s, const kf_stage *stage, stage_arrays arrays,
                       const kf_call *call) {
    stage_parts parts = parts_of(s, stage);
    int last = s->board->member_count - 1;
    if (!s->exposed.array) {
        s->exposed = (exposed_output){call->shared_output, arrays.output + parts.middle.offset,
                                      parts.middle.count};
        write_offsets(s, stage, call);
        board_publish(s->board);
        return MOVED;
    }
    if (!board_all_published(s->board)) return BLOCKED;
    if (s->has_sent) {
        /* What was read from a member that has given up may be anything. Its reason will stop us. */
        if (board_someone_revoked(s->board)) return BLOCKED;
        memcpy(arrays.output, board_slot(s->board, 0), parts.head.count);
        memcpy(arrays.output + parts.tail.offset, board_slot(s->board, last), parts.tail.count);
        s->exposed.array = NULL, s->has_sent = 0;
        return FINISHED;
    }
    uint64_t remaining = call->program->input_bytes - stage->input_offset_bytes;
    if (!s->step && find_arrays(s, arrays, remaining) == BLOCKED) return BLOCKED;
    if (reduce_chunk(s, stage, parts.middle, s->step++)) return MOVED;
    char *slot = board_next_slot(s->board);
    if (s->board->self == 0) reduce_bytes(s, stage, parts.head, slot, NULL);
    if (s->board->self == last) reduce_bytes(s, stage, parts.tail, slot, NULL);
    board_publish(s->board);
    s->has_sent = 1;
    return MOVED;
}

static void withdraw(exposed_output output) {
    uintptr_t in_page = (uintptr_t)output.start % (uintptr_t)getpagesize();
    __atomic_store_n(&output.array->is_withdrawn, 1, __ATOMIC_RELAXED);
    if (mmap(output.start - in_page, output.bytes + in_page, READ_WRITE,
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED)
        return;
    perror("kungfu: cannot protect a kf.empty array from the other ranks after a failed call");
    abort();
}

void direct_stop(exchange_state *s) {
    if (s->exposed.array) board_revoke_arrays(s->board);
    if (s->exposed.array && s->exposed.bytes) withdraw(s->exposed);
    s->exposed.array = NULL;
    for (int member = 0; member < s->board->member_count; member++) {
        arena_view *view = &s->views[member];
        if (view->base) munmap(view->base, view->bytes);
        *view = (arena_view){0};
    }
}
