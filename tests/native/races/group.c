/* Sets up a group of engines in one process, as Python does across processes. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "races.h"

/* The linker sends the engine's calls of mmap, mremap and munmap here. A second mapping of an arena
 * would hide its races from the sanitizer, so the engine gets the owner's. */
static group *current;
void *__real_mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset);
int __real_munmap(void *address, size_t bytes);

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset) {
    if (flags & MAP_FIXED) return address;
    for (int rank = 0; rank < current->size; rank++)
        if (current->ranks[rank].arena_fd == fd) return current->ranks[rank].arena;
    return __real_mmap(address, bytes, protection, flags, fd, offset);
}

void *__wrap_mremap(void *address) { return address; }
int __wrap_munmap(void) { return 0; }

char *new_zeroed_pages(uint64_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    void *pages = __real_mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

void free_pages(char *pages, uint64_t bytes) {
    if (pages) __real_munmap(pages, bytes);
}

void connect_links(kf_link *first, kf_link *second, char *rings) {
    int ends[2], bytes = 8001; /* so that sends are cut short, and in the middle of an element */
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    for (int side = 0; side < 2; side++) {
        kf_link *link = side ? second : first;
        *link = (kf_link){.fd = ends[side]};
        CHECK(!setsockopt(link->fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes));
        if (rings) kf_link_attach_rings(link, rings, side);
    }
}

/* The pattern of recursive doubling, for up to three boards. Returns the number of hops. */
static int find_hops(kf_hop *hops, const int *first_ranks, int board, int board_count) {
    int last = board_count - 1, count = 0;
    if (board_count == 3 && board == 1) {
        hops[count++] = (kf_hop){first_ranks[0], KF_SEND_BALLOT, KF_RECEIVE_WAKE_UP};
        hops[count++] = (kf_hop){first_ranks[0], KF_SEND_NOTHING, KF_RECEIVE_RESULT};
    } else if (board > 0) {
        hops[count++] = (kf_hop){first_ranks[0], KF_SEND_BALLOT, KF_MERGE_BEFORE};
    } else if (last > 0) {
        if (last == 2) hops[count++] = (kf_hop){first_ranks[1], KF_SEND_WAKE_UP, KF_MERGE_AFTER};
        hops[count++] = (kf_hop){first_ranks[last], KF_SEND_BALLOT, KF_MERGE_AFTER};
        if (last == 2) hops[count++] = (kf_hop){first_ranks[1], KF_SEND_BALLOT, KF_RECEIVE_NOTHING};
    }
    return count;
}

static void connect_ranks(group *g, int use_rings) {
    for (int a = 0; a < g->size; a++) {
        for (int b = 0; b < a; b++) {
            if (use_rings) g->rings[a][b] = new_zeroed_pages(kf_link_rings_size());
            connect_links(g->ranks[a].links[b] = malloc(sizeof(kf_link)),
                          g->ranks[b].links[a] = malloc(sizeof(kf_link)), g->rings[a][b]);
        }
    }
}

group *group_new(const layout *shape, int use_rings, int oversubscribed) {
    group *g = current = calloc(1, sizeof *g);
    int size = g->size = shape->size, board_count = shape->board_of[size - 1] + 1;
    int first_ranks[MAX_RANKS + 1], doorbells[MAX_RANKS];
    g->has_one_board = board_count == 1;
    first_ranks[board_count] = size;
    for (int rank = size - 1; rank >= 0; rank--) {
        rank_state *r = &g->ranks[rank];
        first_ranks[shape->board_of[rank]] = rank;
        doorbells[rank] = eventfd(0, EFD_NONBLOCK);
        r->notifier = eventfd(0, EFD_NONBLOCK);
        r->arena = new_zeroed_pages(ARENA_BYTES);
        r->shared = (kf_shared_array){.address = r->arena, .bytes = ARENA_BYTES};
        r->arena_fd = memfd_create("arena", 0);
        CHECK(!ftruncate(r->arena_fd, ARENA_BYTES));
        r->recorder = (kf_recorder){&r->track, r->entries, 7, .is_precise = rank % 2};
        compile_programs(&r->programs, rank, size);
    }
    connect_ranks(g, use_rings);
    for (int rank = 0; rank < size; rank++) {
        rank_state *r = &g->ranks[rank];
        int board = shape->board_of[rank], first = first_ranks[board], self = rank - first;
        r->member_count = first_ranks[board + 1] - first;
        for (int member = 0; member < r->member_count; member++) {
            r->doorbells[member] = dup(doorbells[first + member]);
            r->arenas[member] = g->ranks[first + member].arena_fd;
        }
        if (!self && r->member_count > 1)
            g->boards[first] = new_zeroed_pages(kf_board_bytes(r->member_count));
        r->engine = kf_engine_new(&(kf_setup){
            .rank = rank,
            .size = size,
            .doorbell = r->doorbells[self],
            .notifier = r->notifier,
            .oversubscribed = oversubscribed,
            .hops = r->hops,
            .hop_count = self ? 0 : find_hops(r->hops, first_ranks, board, board_count),
            .board = g->boards[first],
            .member = self,
            .member_count = r->member_count,
            .doorbells = r->doorbells,
            .arenas = r->arenas,
            .recorder = &r->recorder,
        });
        CHECK(r->engine);
    }
    for (int rank = 0; rank < size; rank++) close(doorbells[rank]);
    return g;
}

void close_rank(group *g, int rank) {
    rank_state *r = &g->ranks[rank];
    kf_engine_close(r->engine);
    close(r->notifier);
    for (int member = 0; member < r->member_count; member++) close(r->doorbells[member]);
    for (int peer = 0; peer < g->size; peer++) {
        if (peer != rank) close(r->links[peer]->fd);
        free(r->links[peer]);
    }
    atomic_store_explicit(&r->is_closed, 1, memory_order_relaxed);
}

void group_free(group *g) {
    for (int rank = 0; rank < g->size; rank++) {
        rank_state *r = &g->ranks[rank];
        kf_engine_free(r->engine);
        close(r->arena_fd);
        free_pages(r->arena, ARENA_BYTES);
        free_pages(g->boards[rank], kf_board_bytes(r->member_count));
        for (int peer = 0; peer < rank; peer++)
            free_pages(g->rings[rank][peer], kf_link_rings_size());
    }
    free(g);
}
