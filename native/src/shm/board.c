#include "shm/board.h"

#include <sched.h>

#include "common/common.h"

uint64_t kf_board_bytes(int member_count) { return (uint64_t)member_count * sizeof(member_area); }

static member_flags *flags_of(const board_state *board, int member) {
    return &((member_area *)board->memory)[member].flags;
}

static int has_published(const board_state *board, int member, uint64_t step) {
    return atomic_load(&slot_of(board, member, step)->step) == step;
}

char *board_cell(const board_state *board, int from, int to, uint64_t cell_bytes, int steps_ahead) {
    uint64_t step = board->step + (uint64_t)steps_ahead;
    /* A pair swaps its whole slots, and needs only one cell in each. */
    if (board->member_count == 2) return (char *)slot_of(board, from, step) + LINE_PAIR;
    int owner = board->swapped[step & 3] ? to : from;
    return (char *)slot_of(board, owner, step) + LINE_PAIR +
           (uint64_t)(from + to - owner) * cell_bytes;
}

void board_swap_cells(board_state *board) { board->swapped[(board->step + 2) & 3] ^= 1; }

void board_unswap_next_cells(board_state *board) {
    if (board->member_count > 2) board->swapped[(board->step + 1) & 3] = 0;
}

void board_publish(board_state *board) {
    int self = board->self, core = sched_getcpu() + 1;
    if (core != board->core) atomic_store(&flags_of(board, self)->core, board->core = core);
    uint64_t step = ++board->step;
    board->members_seen = 0;
    board->swapped[(step + 2) & 3] = board->swapped[step & 3];
    /* Sequentially consistent, like the sleeper's side: one of the two sees the other's store. */
    atomic_store(&slot_of(board, self, step)->step, step);
    for (int member = 0; member < board->member_count; member++) {
        if (member == self) continue;
        int awaited = atomic_load(&flags_of(board, member)->awaited);
        if (awaited == self + 1 || awaited == ANY_MEMBER) signal_eventfd(board->doorbells[member]);
    }
}

int board_all_published(board_state *board) {
    for (; board->members_seen < board->member_count; board->members_seen++) {
        int member = board->members_seen;
        if (member != board->self && !has_published(board, member, board->step)) {
            board->awaited = member + 1;
            return 0;
        }
    }
    return 1;
}

int board_someone_is_ahead(board_state *board) {
    for (int member = 0; member < board->member_count; member++)
        if (has_published(board, member, board->step + 1)) return 1;
    board->awaited = ANY_MEMBER;
    return 0;
}

int board_announce_wait(board_state *board, int awaited) {
    atomic_store(&flags_of(board, board->self)->awaited, awaited);
    if (awaited == ANY_MEMBER) return !board_someone_is_ahead(board);
    return awaited != NO_MEMBER && !has_published(board, awaited - 1, board->step);
}

int board_shares_core(const board_state *board, int core) {
    for (int member = 0; member < board->member_count; member++)
        if (member != board->self && atomic_load(&flags_of(board, member)->core) == core + 1)
            return 1;
    return 0;
}

void board_revoke_arrays(board_state *board) {
    atomic_store(&flags_of(board, board->self)->revoked_at, board->step);
    atomic_thread_fence(memory_order_seq_cst);
}

int board_someone_revoked(const board_state *board) {
    atomic_thread_fence(memory_order_seq_cst);
    for (int member = 0; member < board->member_count; member++) {
        uint64_t step = atomic_load(&flags_of(board, member)->revoked_at);
        if (step && step <= board->step) return 1;
    }
    return 0;
}
