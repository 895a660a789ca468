/* A stress test of the C engine, mailboxes and links under ThreadSanitizer: `make races`.
 *
 * Ranks are threads of one process, and reach boards, rings and arenas at the same addresses, so
 * the sanitizer sees races between ranks too. What it cannot see:
 *   - A wrong fence, which it does not model. A wake-up that is lost shows only as a hang.
 *   - Python's threads, `src/python`, GPU calls, and readers of the journal and of link counters.
 *   - Peers that use an arena array after its call was stopped. Their mapping is the owner's here,
 *     so this test leaves its pages alone, and does not touch the array again. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#include "engine.h"

/* Any wait that lasts this long is a hang. */
#define HANG_SECONDS 60

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
_Noreturn void fail(const char *file, int line, const char *condition);

/* Steps a generator, and returns a number below `limit`. */
uint32_t random_below(uint64_t *state, uint32_t limit);

/* programs.c: sums of uint32 arrays, by each way that the engine has. */
enum { MAX_RANKS = 4, MAX_COUNT = 6000 };
typedef enum { TINY, INLINE, MISMATCH, PLAN, BOARD, TWO_STAGES, DIRECT, WAYS } way;

typedef struct {
    kf_program programs[WAYS];
    kf_stage plan_stage, board_stage, two_stages[2];
    kf_plan plan;
    kf_step steps[4];
    kf_exchange exchanges[3];
    kf_span slices[MAX_RANKS];
} program_set;

void compile_programs(program_set *set, int rank, int size);

/* group.c */
enum { ARENA_BYTES = 1 << 20 };

typedef struct {
    int size, board_of[MAX_RANKS]; /* boards are numbered from 0, and their ranks are adjacent */
} layout;

typedef struct {
    kf_engine *engine;
    program_set programs;
    char *arena;
    kf_shared_array shared; /* all of it */
    int arena_fd, notifier;
    int doorbells[MAX_RANKS], arenas[MAX_RANKS]; /* by member; the doorbells are its own copies */
    int member_count;
    kf_hop hops[4];
    kf_link *links[MAX_RANKS];
    kf_recorder recorder;
    kf_journal_track track;
    kf_journal_entry entries[8];
    _Atomic int notifications, is_closed;
} rank_state;

typedef struct {
    int size, has_one_board;
    rank_state ranks[MAX_RANKS];
    char *boards[MAX_RANKS], *rings[MAX_RANKS][MAX_RANKS];
} group;

/* Connects two links by a socket, and by rings too unless `rings` is NULL. */
void connect_links(kf_link *first, kf_link *second, char *rings);
char *new_zeroed_pages(uint64_t bytes);
void free_pages(char *pages, uint64_t bytes);
/* The lanes are connected, but not attached. */
group *group_new(const layout *shape, int use_rings, int oversubscribed);
/* Closes the engine and then, at once, all that it had been lent. */
void close_rank(group *g, int rank);
void group_free(group *g);

/* engines.c, links.c and mailboxes.c each run one trial. */
typedef struct {
    _Atomic uint64_t done[WAYS], stopped, abandoned;
} call_counts;

void stress_engines(uint64_t seed, call_counts *counts);
void stress_links(uint64_t seed);
/* Any nine variants in a row have each kind of link with each ending. */
void stress_mailboxes(uint64_t seed, uint64_t variant);

/* links.c: gives two resumable links a new connection. `sockets` are the old ones, or -1. */
void swap_connection(kf_link **links, int *sockets);
