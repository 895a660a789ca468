/* One trial of three mailboxes with their threads: a hub, and two spokes that it talks to.
 * Each flow has a sending thread, and threads receive by name or from any peer. They wait, poll,
 * retract, or have their mailbox's loop collect. The trial ends quietly, or with calls open. */
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "common/common.h"
#include "messages/transfer.h"
#include "races.h"
#include "resumable.h"

enum { HUB, NODES = 3, ANY = -1, MESSAGES = 48, LARGEST = (1 << 20) + 9, SWAPS = 4 };
typedef enum { RINGS, RESUMABLE, SOCKETS } link_kind;
typedef enum { QUIETLY, HUB_LEAVES, ALL_CLOSE } ending;
typedef enum { WAIT, POLL, COLLECT, RETRACT, STYLES } style;

typedef struct {
    kf_mailbox *mailbox;
    kf_peer *peers[NODES];
    kf_channel *channels[NODES];
    kf_link links[NODES];
    int stop, says_goodbye; /* an eventfd, and what to do on it */
    pthread_t loop;
} node;

typedef struct {
    int self, peer, key;
    uint64_t random;
    pthread_t thread;
} worker;

typedef struct {
    kf_transfer transfer;
    sem_t collected;
} call;

static struct {
    node nodes[NODES];
    ending ending;
    _Atomic uint32_t taken;
    /* By sender, receiver and key: a bit for each message. */
    uint64_t sent[NODES][NODES][2], received[NODES][NODES][2];
} trial;

static char noise[LARGEST + MESSAGES];
static const char keys[] = "na"; /* for named receives, and for those from any peer */

static uint64_t size_of(uint32_t number) {
    static const uint64_t sizes[] = {4, 0, 600, KF_LARGEST_EAGER, 40000, 20, KF_LARGEST_EAGER + 1};
    return number % 23 == 9 ? LARGEST : sizes[number % 7];
}

/* Returns the state once it is not KF_WAITING, or with RETRACT after a moment. */
static int await_change(call *c, style how, uint64_t *random) {
    kf_transfer *t = &c->transfer;
    if (how == RETRACT) return transfer_wait(t, random_below(random, 3) * 100000, 0);
    uint64_t limit = HANG_SECONDS * 1000000000ull, deadline = now_ns() + limit;
    struct timespec until = {time(NULL) + HANG_SECONDS, 0};
    /* A withdrawal may put it back to waiting. */
    while (transfer_state(t) == KF_WAITING) {
        if (how == WAIT) transfer_wait(t, limit, (int)random_below(random, 2));
        else if (how == POLL) transfer_wait(t, 0, 0), usleep(50);
        else if (transfer_watch(t) == KF_WAITING) CHECK(!sem_timedwait(&c->collected, &until));
        CHECK(now_ns() < deadline);
    }
    return transfer_state(t);
}

static void post(call *c, worker *w) {
    node *n = &trial.nodes[w->self];
    c->transfer.mode |= KF_PEER_TO_PEER | (random_below(&w->random, 3) ? 0 : KF_UNATTENDED);
    c->transfer.key = &keys[w->key], c->transfer.key_size = 1;
    sem_init(&c->collected, 0, 0);
    kf_peer *peer = w->peer == ANY ? kf_mailbox_any_peer(n->mailbox) : n->peers[w->peer];
    transfer_post(&c->transfer, peer);
}

static void end_call(call *c) {
    transfer_free(&c->transfer);
    sem_destroy(&c->collected);
}

static int is_cut_short(int state) {
    if (state <= KF_TRANSFERRED) return 0;
    CHECK(trial.ending != QUIETLY && (state == KF_CLOSED || state == KF_PEER_GONE));
    return 1;
}

/* Each buffer is freed as soon as its call lets go of it, so that a later use is a race. */
static void *send_all(void *argument) {
    worker *w = argument;
    int state = KF_WAITING;
    for (uint32_t number = 0; number < MESSAGES && !is_cut_short(state); number++) {
        static const int options[] = {0, 0, KF_HELD, KF_COPIES};
        int option = options[random_below(&w->random, 4)];
        uint64_t size = size_of(number);
        char *data = memcpy(malloc(size + 1), noise + number, size);
        call c = {.transfer = {.mode = KF_SENDS | option, .data = data, .size = size,
                               .note = (char *)&number, .note_size = sizeof number}};
        post(&c, w);
        if (option == KF_COPIES) free(data), data = NULL;
        if (option == KF_HELD) transfer_release(&c.transfer);
        /* The last one tells the receiver to stop. */
        style how = random_below(&w->random, number + 1 < MESSAGES ? STYLES : RETRACT);
        state = await_change(&c, how, &w->random);
        if (state == KF_TRANSFERRED) trial.sent[w->self][w->peer][w->key] |= 1ull << number;
        transfer_retract(&c.transfer);
        free(data);
        end_call(&c);
    }
    return NULL;
}

/* Checks and takes a receive's message. Returns whether it was its sender's last. */
static int take(worker *w, kf_transfer *t, const char *buffer) {
    kf_arrival arrival;
    uint32_t number;
    uint64_t size, sender;
    CHECK(transfer_arrival(t, &arrival) && arrival.note_size == sizeof number);
    memcpy(&number, arrival.note, sizeof number);
    char *payload = transfer_take(t, &size, &sender);
    CHECK(size == size_of(number) && !memcmp(payload ? payload : buffer, noise + number, size));
    uint64_t *received = &trial.received[sender - 1][w->self][w->key];
    CHECK(*received >> number == 0);
    *received |= 1ull << number;
    atomic_fetch_add_explicit(&trial.taken, 1, memory_order_relaxed);
    free(payload), free(arrival.note);
    return number + 1 == MESSAGES;
}

static void *receive_all(void *argument) {
    worker *w = argument;
    int senders = w->peer == ANY ? NODES - 1 : 1, state = KF_WAITING;
    while (senders && !is_cut_short(state)) {
        static const int options[] = {0, KF_ASKS_BUFFER, KF_IN_ORDER | KF_UNTIL_TAKEN};
        char *buffer = random_below(&w->random, 4) ? NULL : malloc(LARGEST);
        call c = {.transfer = {.mode = KF_RECEIVES | options[random_below(&w->random, 3)],
                               .data = buffer, .size = buffer ? LARGEST : 0}};
        style how = random_below(&w->random, STYLES);
        post(&c, w);
        do {
            kf_arrival arrival;
            state = await_change(&c, how, &w->random);
            if (state != KF_NEEDS_BUFFER || !transfer_arrival(&c.transfer, &arrival)) continue;
            char *asked = malloc(arrival.size + 1);
            if (transfer_supply(&c.transfer, arrival.number, asked, arrival.size))
                free(buffer), buffer = asked;
            else free(asked);
            free(arrival.note);
        } while (state < KF_TRANSFERRED && how != RETRACT);
        if (state == KF_TRANSFERRED && (how != RETRACT || random_below(&w->random, 2)))
            senders -= take(w, &c.transfer, buffer);
        transfer_retract(&c.transfer);
        free(buffer);
        end_call(&c);
    }
    return NULL;
}

/* Returns whether a channel has yet to end, or to say goodbye. */
static int collect(node *n) {
    kf_transfer *ended;
    int has_notices, is_talking = 0;
    while (mailbox_collect(n->mailbox, &ended, 1, &has_notices))
        sem_post(&ITEM(ended, call, transfer)->collected);
    for (kf_notice notice; kf_mailbox_take_notice(n->mailbox, &notice);) {
    }
    for (int other = 0; other < NODES; other++) {
        if (!n->channels[other]) continue;
        kf_channel_state state = kf_channel_look(n->channels[other]);
        CHECK(!state.violation && !state.read_error && !state.write_error);
        if (state.has_ended) kf_peer_set_state(n->peers[other], KF_GONE);
        is_talking |= !state.has_ended && !state.said_goodbye;
    }
    return is_talking;
}

static void *run_loop(void *argument) {
    node *n = argument;
    struct pollfd waits[] = {{kf_mailbox_descriptor(n->mailbox), POLLIN, 0}, {n->stop, POLLIN, 0}};
    while (poll(waits, 2, -1) > 0 && !waits[1].revents) collect(n);
    if (n->says_goodbye) {
        kf_mailbox_begin_closing(n->mailbox);
        for (int spoke = 1; spoke < NODES; spoke++) kf_channel_leave(n->channels[spoke]);
        while (collect(n)) CHECK(poll(waits, 1, HANG_SECONDS * 1000) > 0);
    }
    kf_mailbox_close(n->mailbox);
    collect(n);
    return NULL;
}

/* As both routers would. They wake the channels only now, so that later a lost wake-up shows. */
static void reconnect(int spoke, int *sockets) {
    node *ends[] = {&trial.nodes[HUB], &trial.nodes[spoke]};
    int others[] = {spoke, HUB};
    swap_connection((kf_link *[]){&ends[0]->links[spoke], &ends[1]->links[HUB]}, sockets);
    for (int has_output = 1; has_output; sched_yield()) {
        has_output = 0;
        for (int side = 0; side < 2; side++) {
            has_output |= kf_link_pump(&ends[side]->links[others[side]], 0).records.has_output;
            kf_channel_wake(ends[side]->channels[others[side]]);
        }
    }
}

static void open_channel(int self, int other) {
    node *n = &trial.nodes[self];
    CHECK(n->channels[other] = kf_channel_open(n->peers[other], KF_PEER_TO_PEER, &n->links[other]));
}

static void free_node(node *n, link_kind kind) {
    for (int other = 0; other < NODES; other++) {
        kf_peer_release(n->peers[other]);
        if (!n->channels[other]) continue;
        kf_channel_close(n->channels[other]);
        if (kind == RESUMABLE) kf_link_release(&n->links[other]);
        else close(n->links[other].fd);
    }
    kf_peer_release(kf_mailbox_any_peer(n->mailbox));
    close(n->stop);
}

void stress_mailboxes(uint64_t seed, uint64_t variant) {
    /* Six senders, and then their receivers. */
    worker workers[] = {
        {.self = HUB, .peer = 1}, {.self = HUB, .peer = 2},
        {.self = 1, .peer = HUB}, {.self = 1, .peer = HUB, .key = 1},
        {.self = 2, .peer = HUB}, {.self = 2, .peer = HUB, .key = 1},
        {.self = 1, .peer = HUB}, {.self = 2, .peer = HUB},
        {.self = HUB, .peer = 1}, {.self = HUB, .peer = 2}, {.self = HUB, .peer = ANY, .key = 1},
    };
    enum { SENDERS = 6, WORKERS = sizeof workers / sizeof *workers };
    link_kind kind = variant % 3;
    node *nodes = trial.nodes;
    char *rings[NODES] = {0};
    int sockets[NODES][2], activity = eventfd(0, EFD_NONBLOCK);
    memset(&trial, 0, sizeof trial), memset(sockets, -1, sizeof sockets);
    trial.ending = variant / 3 % 3;
    nodes[HUB].says_goodbye = trial.ending == HUB_LEAVES;
    if (!noise[0]) for (size_t i = 0; i < sizeof noise; i++) noise[i] = (char)(1 + i % 251);

    for (node *n = nodes; n < nodes + NODES; n++) {
        CHECK(n->mailbox = kf_mailbox_new(1));
        n->stop = eventfd(0, EFD_NONBLOCK);
        for (int other = 0; other < NODES; other++)
            n->peers[other] = kf_peer_new(n->mailbox, other + 1u);
    }
    /* Before the channels, so that some calls wait for a dial. */
    for (int i = 0; i < WORKERS; i++) {
        workers[i].random = seed << 8 | (uint64_t)i;
        void *(*work)(void *) = i < SENDERS ? send_all : receive_all;
        CHECK(!pthread_create(&workers[i].thread, NULL, work, &workers[i]));
    }
    for (int spoke = 1; spoke < NODES; spoke++) {
        kf_link *near = &nodes[HUB].links[spoke], *far = &nodes[spoke].links[HUB];
        if (kind == RINGS) rings[spoke] = new_zeroed_pages(kf_link_rings_size());
        if (kind != RESUMABLE) connect_links(near, far, rings[spoke]);
        else CHECK(kf_link_make_resumable(near, 0, activity) &&
                   kf_link_make_resumable(far, 0, activity));
        open_channel(HUB, spoke), open_channel(spoke, HUB);
    }
    for (node *n = nodes; n < nodes + NODES; n++)
        CHECK(!pthread_create(&n->loop, NULL, run_loop, n));
    for (int swap = 0; kind == RESUMABLE && swap < SWAPS; swap++) {
        for (int spoke = 1; spoke < NODES; spoke++) reconnect(spoke, sockets[spoke]);
        usleep(random_below(&seed, 3000));
    }

    if (trial.ending != QUIETLY) {
        uint32_t moment = random_below(&seed, 2 * MESSAGES);
        while (atomic_load_explicit(&trial.taken, memory_order_relaxed) < moment) usleep(200);
        for (int i = 0; i < (trial.ending == ALL_CLOSE ? NODES : 1); i++)
            signal_eventfd(nodes[i].stop);
    }
    for (int i = 0; i < WORKERS; i++) pthread_join(workers[i].thread, NULL);
    for (node *n = nodes; n < nodes + NODES; n++)
        signal_eventfd(n->stop), pthread_join(n->loop, NULL);
    /* A send that ended well is received, unless its receiver closed first. */
    for (worker *w = workers; w < workers + SENDERS; w++)
        if (trial.ending == QUIETLY || (trial.ending == HUB_LEAVES && w->self == HUB))
            CHECK(!(trial.sent[w->self][w->peer][w->key] &
                    ~trial.received[w->self][w->peer][w->key]));

    for (int i = 0; i < NODES; i++) {
        free_node(&nodes[i], kind);
        free_pages(rings[i], kf_link_rings_size());
        if (sockets[i][0] >= 0) close(sockets[i][0]), close(sockets[i][1]);
    }
    close(activity);
}
