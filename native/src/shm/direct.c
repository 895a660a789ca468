/* An all-reduce of arrays that live in arenas: members read each other's arrays with no staging.
 *
 * The first step tells where the arrays are. Each later one says that a member's next chunk is
 * reduced, and the last that it has stopped reading. Sums have the same order as staged ones. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "engine/state.h"

typedef struct {
    uint64_t input, output, end;
} whereabouts;

static int map_arena(kf_engine *e, int member, uint64_t bytes) {
    arena_view *view = &e->arenas[member];
    if (view->bytes >= bytes) return 1;
    struct stat file;
    if (fstat(e->setup.arenas[member], &file) || (uint64_t)file.st_size < bytes) {
        report_garbled(e, -1);
        return 0;
    }
    void *base = view->base ? mremap((void *)view->base, view->bytes, bytes, MREMAP_MAYMOVE)
                            : mmap(NULL, bytes, PROT_READ, MAP_SHARED, e->setup.arenas[member], 0);
    if (base == MAP_FAILED) {
        report_fault(e, KF_SYSTEM_FAULT, -1, errno);
        return 0;
    }
    madvise(base, bytes, MADV_DONTFORK);
    *view = (arena_view){base, bytes};
    return 1;
}

static void tell_whereabouts(kf_engine *e, const kf_stage *stage, const kf_call *c) {
    uint64_t input = (uint64_t)c->shared_input, output = (uint64_t)c->shared_output;
    *(whereabouts *)board_next_slot(e) = (whereabouts){
        .input = input + stage->input_offset_bytes,
        .output = output + stage->output_offset_bytes,
        .end = (input > output ? input : output) + c->program->input_bytes,
    };
}

static int lies_before(uint64_t end, uint64_t start, uint64_t bytes) {
    return start <= end && bytes <= end - start;
}

/* `bytes` is what remains of each array from the start of the stage. */
static int find_arrays(kf_engine *e, stage_arrays own, uint64_t bytes) {
    exchange_state *s = &e->exchange;
    for (int member = 0; member < e->setup.member_count; member++) {
        if (member == e->setup.member) {
            s->inputs[member] = own.input;
            continue;
        }
        whereabouts where = *(const volatile whereabouts *)board_slot(e, member);
        if (!lies_before(where.end, where.input, bytes) ||
            !lies_before(where.end, where.output, bytes)) {
            report_garbled(e, -1);
            return 0;
        }
        if (!map_arena(e, member, where.end)) return 0;
        s->inputs[member] = e->arenas[member].base + where.input;
        s->outputs[member] = e->arenas[member].base + where.output;
    }
    return 1;
}

static void take(kf_engine *e, const kf_stage *stage, char *output, uint64_t index) {
    uint64_t size = kf_type_size(stage->output_type);
    for (int turn = 1; turn < e->setup.member_count; turn++) {
        int member = (e->setup.member + turn) % e->setup.member_count;
        kf_span span = chunk_of(stage->exchange->receive[member], stage->exchange->chunk, index);
        uint64_t start = span.offset * size;
        if (!span.count) continue;
        const char *source = e->exchange.outputs[member] + start;
        copy_for_others(&e->exchange.take_timing, output + start, source, span.count * size);
    }
}

static void combine(kf_engine *e, const kf_stage *stage, char *output, uint64_t index) {
    kf_span span = chunk_of(stage->exchange->send[e->setup.member], stage->exchange->chunk, index);
    uint64_t start = span.offset * kf_type_size(stage->input_type);
    if (!span.count) return;
    for (int member = 0; member < e->setup.member_count; member++)
        e->operands[member] = (kf_operand){e->exchange.inputs[member] + start, stage->input_type};
    kf_reduce(output + start, stage->output_type, e->operands, e->setup.member_count, span.count,
              stage->op, stage->divisor);
}

outcome direct_advance(kf_engine *e, const kf_stage *stage, stage_arrays arrays, const call *c) {
    exchange_state *s = &e->exchange;
    if (!s->exposed) {
        s->exposed = 1;
        tell_whereabouts(e, stage, &c->public);
        board_publish(e);
        return MOVED;
    }
    if (!board_all_published(e)) return BLOCKED;
    if (s->step > stage->exchange->chunks) {
        /* What we read from a member that has given up may be anything. Its reason will stop us. */
        if (board_someone_withdrew(e)) return BLOCKED;
        s->exposed = 0;
        return FINISHED;
    }
    if (s->step) take(e, stage, arrays.output, s->step - 1);
    else if (!find_arrays(e, arrays, c->public.program->input_bytes - stage->input_offset_bytes))
        return BLOCKED;
    combine(e, stage, arrays.output, s->step++);
    board_publish(e);
    return MOVED;
}
