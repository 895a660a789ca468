/* One trial of a link: both ends send and receive at once, and sleep whenever nothing moves.
 * Under a resumable link, a third thread acts as both routers, and keeps swapping its connection. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "common/common.h"
#include "net/resumable_link.h"
#include "races.h"
#include "resumable.h"

/* A ring fills and wraps, and so does a resumable link's window. */
enum { TOTAL_BYTES = 9 << 19, PERIOD = 251 };

typedef struct {
    kf_link link;
    uint64_t random;
    int closes_first, doorbell;
    _Atomic int is_done;
} link_end;

static uint64_t random_size(link_end *end, uint64_t done) {
    uint32_t limit = 1u << random_below(&end->random, 21);
    return smaller(1 + random_below(&end->random, limit), TOTAL_BYTES - done);
}

static void wait_for_link(link_end *end, int to_receive, int to_send) {
    kf_link *link = &end->link;
    short events = (short)kf_link_prepare_wait(link, to_receive, to_send);
    struct pollfd waits[] = {{link->resumable ? resumable_descriptor(link) : link->fd, events, 0},
                             {end->doorbell, POLLIN, 0}};
    CHECK(!events || poll(waits, 2, HANG_SECONDS * 1000) > 0);
    if (waits[1].revents) eventfd_read(end->doorbell, &(eventfd_t){0});
}

static void *pump(void *argument) {
    link_end *end = argument;
    kf_link *link = &end->link;
    uint8_t *outgoing = malloc(TOTAL_BYTES), *incoming = malloc(TOTAL_BYTES);
    for (uint32_t i = 0; i < TOTAL_BYTES; i++) outgoing[i] = (uint8_t)(i % PERIOD);
    while (link->sent < TOTAL_BYTES || link->received < TOTAL_BYTES) {
        uint64_t sent = link->sent, received = link->received;
        int to_send = sent < TOTAL_BYTES, to_receive = received < TOTAL_BYTES;
        /* One end reads nothing until it has sent all, so that the other finds the link full. */
        if (end->closes_first && to_send) to_receive = 0;
        if (to_send) CHECK(kf_link_send(link, outgoing + sent, random_size(end, sent)) >= 0);
        if (to_receive)
            CHECK(kf_link_receive(link, incoming + received, random_size(end, received)) >= 0);
        if (link->sent == sent && link->received == received)
            wait_for_link(end, to_receive, to_send);
    }
    for (uint32_t i = 0; i < TOTAL_BYTES; i++) CHECK(incoming[i] == i % PERIOD);
    if (!end->closes_first) {
        int64_t result;
        while (!(result = kf_link_receive(link, incoming, 1))) wait_for_link(end, 1, 0);
        CHECK(result == -EPIPE);
    }
    if (link->resumable) kf_link_end(link);
    else close(link->fd);
    atomic_store(&end->is_done, 1);
    free(outgoing);
    free(incoming);
    return NULL;
}

void swap_connection(kf_link **links, int *sockets) {
    uint64_t received[2];
    for (int side = 0; side < 2; side++) {
        kf_link_state state = kf_link_disconnect(links[side]);
        CHECK(state.error != EBADMSG);
        received[side] = state.records.received;
        if (sockets[side] >= 0) close(sockets[side]);
    }
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    for (int side = 0; side < 2; side++)
        CHECK(!kf_link_connect(links[side], sockets[side], NULL, received[1 - side]));
}

static void act_as_routers(link_end *ends, uint64_t random) {
    int sockets[] = {-1, -1};
    for (int turn = 0; !atomic_load(&ends[0].is_done) || !atomic_load(&ends[1].is_done); turn++) {
        if (turn % 8 == 0) swap_connection((kf_link *[]){&ends[0].link, &ends[1].link}, sockets);
        for (int side = 0; side < 2; side++) {
            CHECK(kf_link_pump(&ends[side].link, (int)random_below(&random, 2)).error != EBADMSG);
            kf_link_take_activity(&ends[side].link);
            kf_link_shrink(&ends[side].link);
            signal_eventfd(ends[side].doorbell);
        }
        usleep(random_below(&random, 100 + 10 * (uint32_t)turn));
    }
    close(sockets[0]);
    close(sockets[1]);
}

void stress_links(uint64_t seed) {
    link_end ends[] = {{.random = seed, .closes_first = 1}, {.random = ~seed}};
    int is_resumable = seed % 2, activity = eventfd(0, EFD_NONBLOCK);
    char *rings = seed % 4 == 2 ? new_zeroed_pages(kf_link_rings_size()) : NULL;
    if (!is_resumable) connect_links(&ends[0].link, &ends[1].link, rings);
    pthread_t users[2];
    for (int side = 0; side < 2; side++) {
        ends[side].doorbell = eventfd(0, EFD_NONBLOCK);
        CHECK(!is_resumable || kf_link_make_resumable(&ends[side].link, 0, activity));
        CHECK(!pthread_create(&users[side], NULL, pump, &ends[side]));
    }
    if (is_resumable) act_as_routers(ends, seed);
    for (int side = 0; side < 2; side++) {
        pthread_join(users[side], NULL);
        close(ends[side].doorbell);
        if (is_resumable) kf_link_release(&ends[side].link);
    }
    close(activity);
    free_pages(rings, kf_link_rings_size());
}
