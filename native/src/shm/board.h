/* The board: shared memory in which the ranks of one host, its members, move in steps.
 *
 * In each step a member fills one of its two slots, publishes it, waits until all have published,
 * and reads theirs. Publishing step t+1 says that it has read step t, so a member that has seen
 * everyone's t+1 may fill the slot of step t again. In any step, a word has a single writer.
 *
 * Memory that had one reader is next written by that reader, whose cache already owns it. Between
 * cores that share no cache, this is over twice as fast as writing to a fixed place. */
#pragma once
#include <stdatomic.h>

#include "engine.h"

/* Whom a member waits for: one of these, or a member's number plus 1. */
enum { NO_MEMBER = 0, ANY_MEMBER = -1 };

/* Two lines, because processors fetch cache lines in pairs. */
#define LINE_PAIR 128

typedef struct {
    _Alignas(LINE_PAIR) _Atomic int awaited; /* while it sleeps */
    _Atomic uint64_t revoked_at; /* a step, or 0 */
    _Atomic int core; /* on which it last published, plus 1 */
} member_flags;

/* The step number shares its line with the start of the data: a small call costs one cache miss. */
typedef struct {
    _Alignas(LINE_PAIR) _Atomic uint64_t step;
    char data[KF_SLOT_BYTES + LINE_PAIR - sizeof(uint64_t)];
} member_slot;

typedef struct {
    member_flags flags;
    member_slot slots[2];
} member_area;

/* One member's private view of the board. Only the driver uses it. */
typedef struct {
    char *memory; /* NULL for a lone member */
    int self, member_count;
    const int *doorbells;
    uint64_t step;    /* the last that we published */
    int members_seen; /* to have published it too */
    int core;         /* as last stored on the board */
    int swapped[4];   /* by step: whether cells lie in their readers' slots */
    int awaited;
} board_state;

static inline member_slot *slot_of(const board_state *board, int member, uint64_t step) {
    int owner = board->member_count == 2 ? member ^ board->swapped[step & 3] : member;
    return &((member_area *)board->memory)[owner].slots[step & 1];
}

/* The slot that we fill for the next step, and the one that a member filled for this step. */
static inline char *board_next_slot(const board_state *board) {
    return slot_of(board, board->self, board->step + 1)->data;
}

static inline const char *board_slot(const board_state *board, int member) {
    return slot_of(board, member, board->step)->data;
}

/* The part of a slot in which one member writes to another. `steps_ahead` is -1, 0 or 1. */
char *board_cell(const board_state *board, int from, int to, uint64_t cell_bytes, int steps_ahead);
/* Gives each cell of this step to its reader, for the step after next. All members must call it. */
void board_swap_cells(board_state *board);
/* Puts the next step's cells in their writers' slots, which is needed if they are to be read one
 * step late: by then any other slot's owner may be filling it again. All members must call it. */
void board_unswap_next_cells(board_state *board);

void board_publish(board_state *board);
/* Both set `awaited` when they return 0. */
int board_all_published(board_state *board);
int board_someone_is_ahead(board_state *board);

/* Asks `awaited` to ring our doorbell. Returns 0 if it has published meanwhile. */
int board_announce_wait(board_state *board, int awaited);
/* Whether another member last published on this core. */
int board_shares_core(const board_state *board, int core);

/* Says that our arrays go back to their owner while others may still be using them. */
void board_revoke_arrays(board_state *board);
/* Only up to this step: a member that gave up in a later call was done with this one. */
int board_someone_revoked(const board_state *board);
