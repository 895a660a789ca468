/* All-reduces arrays that live in arenas: members read each other's arrays with no copy between.
 *
 * The first step tells where the arrays are. Each later one says that a member's next chunk is
 * reduced, and the last that it has stopped reading. Sums have the same order as on the board. */
#include <sys/mman.h>
#include <sys/stat.h>

#include "shm/exchange.h"

typedef struct {
    uint64_t input, output, end;
} array_offsets;

static outcome map_arena(exchange_state *s, int member, uint64_t bytes) {
    arena_view *view = &s->views[member];
    if (view->bytes >= bytes) return MOVED;
    struct stat file;
    if (fstat(s->arenas[member], &file) || (uint64_t)file.st_size < bytes)
        return report_garbled(s->control, -1);
    void *base = view->base ? mremap((void *)view->base, view->bytes, bytes, MREMAP_MAYMOVE)
                            : mmap(NULL, bytes, PROT_READ, MAP_SHARED, s->arenas[member], 0);
    if (base == MAP_FAILED) return report_fault(s->control, KF_SYSTEM_FAULT, -1, errno);
    madvise(base, bytes, MADV_DONTFORK);
    *view = (arena_view){.base = base, .bytes = bytes};
    return MOVED;
}

static void write_offsets(exchange_state *s, const kf_stage *stage, const kf_call *c) {
    uint64_t input = (uint64_t)c->shared_input, output = (uint64_t)c->shared_output;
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
            view->input = own.input;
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

static void receive_chunk(exchange_state *s, const kf_stage *stage, char *output, uint64_t index) {
    uint64_t size = kf_type_size(stage->output_type);
    for (int turn = 1; turn < s->board->member_count; turn++) {
        int member = (s->board->self + turn) % s->board->member_count;
        kf_span span = chunk_of(stage->exchange->receive[member], stage->exchange->chunk, index);
        uint64_t start = span.offset * size;
        if (!span.count) continue;
        const char *source = s->views[member].output + start;
        copy_for_others(&s->receive_timing, output + start, source, span.count * size);
    }
}

static void reduce_chunk(exchange_state *s, const kf_stage *stage, char *output, uint64_t index) {
    kf_span span = chunk_of(stage->exchange->send[s->board->self], stage->exchange->chunk, index);
    uint64_t start = span.offset * kf_type_size(stage->input_type);
    if (!span.count) return;
    for (int member = 0; member < s->board->member_count; member++)
        s->operands[member] = (kf_operand){s->views[member].input + start, stage->input_type};
    kf_reduce(output + start, stage->output_type, s->operands, s->board->member_count, span.count,
              stage->op, stage->divisor);
}

outcome direct_advance(exchange_state *s, const kf_stage *stage, stage_arrays arrays,
                       const kf_call *call) {
    if (!s->is_exposed) {
        s->is_exposed = 1;
        write_offsets(s, stage, call);
        board_publish(s->board);
        return MOVED;
    }
    if (!board_all_published(s->board)) return BLOCKED;
    if (s->step > stage->exchange->chunks) {
        /* What we read from a member that has given up may be anything. Its reason will stop us. */
        if (board_someone_revoked(s->board)) return BLOCKED;
        s->is_exposed = 0;
        return FINISHED;
    }
    uint64_t remaining = call->program->input_bytes - stage->input_offset_bytes;
    if (s->step) receive_chunk(s, stage, arrays.output, s->step - 1);
    else if (find_arrays(s, arrays, remaining) == BLOCKED) return BLOCKED;
    reduce_chunk(s, stage, arrays.output, s->step++);
    board_publish(s->board);
    return MOVED;
}

void direct_stop(exchange_state *s) {
    if (s->is_exposed) board_revoke_arrays(s->board);
    s->is_exposed = 0;
    for (int member = 0; member < s->board->member_count; member++) {
        arena_view *view = &s->views[member];
        if (view->base) munmap((void *)view->base, view->bytes);
        *view = (arena_view){0};
    }
}
