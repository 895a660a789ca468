/* One trial of a link: both ends send and receive at once, and sleep whenever nothing moves. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "common/common.h"
#include "races.h"

/* A ring fills, and wraps twice. */
enum { TOTAL_BYTES = 5 << 19, PERIOD = 251 };

typedef struct {
    kf_link link;
    uint64_t random;
    int closes_first;
} link_end;

static uint64_t random_size(link_end *end, uint64_t done) {
    uint32_t limit = 1u << random_below(&end->random, 21);
    return smaller(1 + random_below(&end->random, limit), TOTAL_BYTES - done);
}

static void wait_for_link(kf_link *link, int to_receive, int to_send) {
    struct pollfd wait = {link->fd, (short)kf_link_prepare_wait(link, to_receive, to_send), 0};
    CHECK(!wait.events || poll(&wait, 1, HANG_SECONDS * 1000) == 1);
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
            wait_for_link(link, to_receive, to_send);
    }
    for (uint32_t i = 0; i < TOTAL_BYTES; i++) CHECK(incoming[i] == i % PERIOD);
    if (!end->closes_first) {
        int64_t result;
        while (!(result = kf_link_receive(link, incoming, 1))) wait_for_link(link, 1, 0);
        CHECK(result == -EPIPE);
    }
    close(link->fd);
    free(outgoing);
    free(incoming);
    return NULL;
}

void stress_links(uint64_t seed) {
    link_end ends[] = {{.random = seed, .closes_first = 1}, {.random = ~seed}};
    char *rings = seed % 4 ? new_zeroed_pages(kf_link_rings_size()) : NULL;
    connect_links(&ends[0].link, &ends[1].link, rings);
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, pump, &ends[1]));
    pump(&ends[0]);
    pthread_join(other, NULL);
    free_pages(rings, kf_link_rings_size());
}
