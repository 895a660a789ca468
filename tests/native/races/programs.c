/* Builds by hand what Python's compiler would, with small chunks so that calls take many steps. */
#include <stdio.h>

#include "races.h"
#include "reduce.h"

enum { CHUNK = 250 };

static const uint64_t counts[WAYS] = {
    [TINY] = 1,          [INLINE] = 2500,      [MISMATCH] = 2,      [PLAN] = MAX_COUNT,
    [BOARD] = MAX_COUNT, [DIRECT] = MAX_COUNT, [TWO_STAGES] = MAX_COUNT,
};

static kf_stage new_stage(int input, const kf_plan *plan, const kf_exchange *exchange) {
    return (kf_stage){.plan = plan, .exchange = exchange, .input = input, .output = KF_OUTPUT,
                      .input_type = KF_UINT32, .output_type = KF_UINT32, .op = KF_SUM,
                      .divisor = 1};
}

/* Each step has a queue of its own, and a send waits for the step before it. */
static void add_step(program_set *set, int action, int peer, int source, int target) {
    int number = set->plan.step_count++, waits = action == KF_SEND && number > 0;
    set->plan.queue_count++;
    set->steps[number] = (kf_step){.action = action, .peer = peer, .source = source,
                                   .target = target, .wire = target, .count = MAX_COUNT,
                                   .first_dependency = number - 1, .dependency_count = waits,
                                   .next = -1};
}

/* The sum grows along the chain of ranks, and the result comes back the same way. */
static void build_chain(program_set *set, int rank, int size) {
    static const int numbers[] = {0, 1, 2, 3};
    set->plan = (kf_plan){.steps = set->steps, .dependencies = numbers, .queue_heads = numbers,
                          .segment = CHUNK, .scratch_count = KF_SEGMENT_WINDOW * CHUNK};
    int is_last = rank == size - 1;
    if (rank) add_step(set, KF_REDUCE, rank - 1, KF_INPUT, is_last ? KF_OUTPUT : KF_SCRATCH);
    if (!is_last) {
        add_step(set, KF_SEND, rank + 1, rank ? KF_SCRATCH : KF_INPUT, KF_INPUT);
        add_step(set, KF_RECEIVE, rank + 1, KF_INPUT, KF_OUTPUT);
    }
    if (rank) add_step(set, KF_SEND, rank - 1, KF_OUTPUT, KF_INPUT);
    set->plan_stage = new_stage(KF_INPUT, &set->plan, NULL);
}

static void build_exchanges(program_set *set, int size) {
    static const int modes[] = {KF_ALL_REDUCE, KF_REDUCE_SCATTER, KF_ALL_GATHER};
    uint64_t slice = MAX_COUNT / (uint64_t)size;
    for (int member = 0; member < size; member++)
        set->slices[member] = (kf_span){(uint64_t)member * slice, slice};
    for (int i = 0; i < 3; i++) {
        int gathers = modes[i] == KF_ALL_GATHER;
        set->exchanges[i] = (kf_exchange){.mode = modes[i], .root = -1,
                                          .is_one_way = gathers && size > 2, .send = set->slices,
                                          .receive = set->slices, .chunk = CHUNK,
                                          .chunks = slice / CHUNK,
                                          .cell_bytes = gathers ? 0 : 4096};
    }
    set->board_stage = new_stage(KF_INPUT, NULL, &set->exchanges[0]);
    set->two_stages[0] = new_stage(KF_INPUT, NULL, &set->exchanges[1]);
    set->two_stages[1] = new_stage(KF_OUTPUT, NULL, &set->exchanges[2]);
}

void compile_programs(program_set *set, int rank, int size) {
    build_chain(set, rank, size);
    build_exchanges(set, size);
    for (way w = 0; w < WAYS; w++) {
        kf_program *program = &set->programs[w];
        uint64_t count = counts[w];
        program->digest = w == MISMATCH && rank == size - 1 ? 100 : 1 + w;
        program->input_bytes = program->output_bytes = 4 * count;
        snprintf(program->description, KF_DESCRIPTION_BYTES, "%d", rank);
        if (w < PLAN) {
            program->inline_payload =
                (kf_inline_payload){count, KF_UINT32, KF_SUM, 1, {0, count}, {0, count}};
        } else {
            program->stages = w == PLAN         ? &set->plan_stage
                              : w == TWO_STAGES ? set->two_stages
                                                : &set->board_stage;
            program->stage_count = w == TWO_STAGES ? 2 : 1;
        }
    }
}
