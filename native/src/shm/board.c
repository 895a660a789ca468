/* The board: shared memory in which the ranks of one host, its members, move in steps.
 *
 * In each step a member fills one of its two slots, publishes it, waits until all have published,
 * and reads theirs. Publishing step t+1 says that it has read step t, so a member that has seen
 * everyone's t+1 may fill the slot of step t again. In any step, a word has a single writer.
 *
 * Memory that had one reader is next written by that reader, whose cache already owns it. Between
 * cores that share no cache, this is over twice as fast as writing to a fixed place. */
#include <sched.h>

#include "engine/state.h"

/* Two lines, because processors fetch cache lines in pairs. */
#define LINE 128

typedef struct {
    _Alignas(LINE) _Atomic int waits_for; /* as in `wants.member` */
    _Atomic int withdrew;
    _Atomic int core; /* on which it last published, plus 1 */
} member_flags;

/* The step number shares its line with the start of the data: a small call costs one cache miss. */
typedef struct {
    _Alignas(LINE) _Atomic uint64_t step;
    char data[KF_SLOT_BYTES + LINE - sizeof(uint64_t)];
} slot;

typedef struct {
    member_flags flags;
    slot slots[2];
} member_area;

uint64_t kf_board_bytes(int members) { return (uint64_t)members * sizeof(member_area); }

static member_area *area(kf_engine *e, int member) {
    return (member_area *)e->setup.board + member;
}

static slot *slot_of(kf_engine *e, int member, uint64_t step) {
    return &area(e, e->setup.member_count == 2 ? member ^ e->turned[step & 3] : member)->slots[step & 1];
}

static int has_published(kf_engine *e, int member, uint64_t step) {
    return atomic_load(&slot_of(e, member, step)->step) == step;
}

char *board_next_slot(kf_engine *e) { return slot_of(e, e->setup.member, e->board_step + 1)->data; }

const char *board_slot(kf_engine *e, int member) { return slot_of(e, member, e->board_step)->data; }

/* `steps_ahead` is -1, 0 or 1. */
char *board_cell(kf_engine *e, int from, int to, uint64_t cell_bytes, int steps_ahead) {
    uint64_t step = e->board_step + (uint64_t)steps_ahead;
    /* A pair turns its whole slots round, and needs only one cell in each. */
    if (e->setup.member_count == 2) return (char *)slot_of(e, from, step) + LINE;
    int owner = e->turned[step & 3] ? to : from;
    return (char *)slot_of(e, owner, step) + LINE + (uint64_t)(from + to - owner) * cell_bytes;
}

/* Gives each cell of this step to its reader, for the step after next. All members must call it. */
void board_turn_cells(kf_engine *e) { e->turned[(e->board_step + 2) & 3] ^= 1; }

/* Puts the next step's cells in their writers' slots, which is needed if they are to be read one
 * step late: by then any other slot's owner may be filling it again. All members must call it. */
void board_keep_cells_at_home(kf_engine *e) {
    if (e->setup.member_count > 2) e->turned[(e->board_step + 1) & 3] = 0;
}

void board_publish(kf_engine *e) {
    int self = e->setup.member, core = sched_getcpu() + 1;
    if (core != e->core) atomic_store(&area(e, self)->flags.core, e->core = core);
    uint64_t step = ++e->board_step;
    e->members_seen = 0;
    e->turned[(step + 2) & 3] = e->turned[step & 3];
    /* Sequentially consistent, like the sleeper's side: one of the two sees the other's store. */
    atomic_store(&slot_of(e, self, step)->step, step);
    for (int member = 0; member < e->setup.member_count; member++) {
        if (member == self) continue;
        int waits_for = atomic_load(&area(e, member)->flags.waits_for);
        if (waits_for == self + 1 || waits_for == ANY_MEMBER)
            signal_eventfd(e->setup.doorbells[member]);
    }
}

int board_all_published(kf_engine *e) {
    for (; e->members_seen < e->setup.member_count; e->members_seen++) {
        if (e->members_seen != e->setup.member &&
            !has_published(e, e->members_seen, e->board_step)) {
            e->wants.member = e->members_seen + 1;
            return 0;
        }
    }
    return 1;
}

int board_someone_is_ahead(kf_engine *e) {
    for (int member = 0; member < e->setup.member_count; member++)
        if (has_published(e, member, e->board_step + 1)) return 1;
    e->wants.member = ANY_MEMBER;
    return 0;
}

int board_core(kf_engine *e, int member) { return atomic_load(&area(e, member)->flags.core) - 1; }

/* Returns 0 if what we would sleep for has happened meanwhile. */
int board_announce_wait(kf_engine *e, int member) {
    atomic_store(&area(e, e->setup.member)->flags.waits_for, member);
    if (member == ANY_MEMBER) return !board_someone_is_ahead(e);
    return member && !has_published(e, member - 1, e->board_step);
}

/* Says that our arrays go back to their owner while others may still be reading them. */
void board_withdraw(kf_engine *e) {
    atomic_store(&area(e, e->setup.member)->flags.withdrew, 1);
    atomic_thread_fence(memory_order_seq_cst);
}

int board_someone_withdrew(kf_engine *e) {
    atomic_thread_fence(memory_order_seq_cst);
    for (int member = 0; member < e->setup.member_count; member++)
        if (atomic_load(&area(e, member)->flags.withdrew)) return 1;
    return 0;
}
