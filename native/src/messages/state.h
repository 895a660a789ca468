/* The inside of a mailbox. One lock guards all of it, and the links of its channels.
 * A link's own lock is the only one that is taken while it is held.
 *
 * A channel carries frames both ways: a `frame_header`, the key, the note, then any payload. Only
 * MESSAGE and OFFER have a key and a note, and their order is the order of messages. A ticket is
 * the sender's number for a message or a ping.
 *   MESSAGE     A whole message, of a size up to `largest_eager`. Its payload follows.
 *   OFFER       A message of this key and size waits at the sender.
 *   ASK         A receive has claimed the offer with this ticket.
 *   DATA        The next `size` bytes of that message follow. Those of several take turns.
 *   WITHDRAW    The sender gave up on the offer. Any part already sent is discarded.
 *   CREDIT      Adds `size` to the other side's credit. A ticket above its most credit replaces
 *               that limit.
 *   PING, PONG  A round trip.
 *   GOODBYE     The router is closing, and this is its last frame. A stream that ends without it
 *               means that the peer is lost.
 *   PUSH        The whole payload of an offer of up to KF_LARGEST_EAGER, unasked, since credit is
 *               back.
 *   SKIP        Nobody will take this offer. The sender withdraws it, and counts it as sent.
 *
 * Each direction starts with KF_CREDIT_WINDOW of credit, which is also its most. A MESSAGE or a
 * PUSH takes its `credit_cost`, which the receiver returns once the message is claimed. An OFFER
 * needs none, so unclaimed messages never block a posted receive. A peer that breaks these rules
 * is dropped. */
#pragma once
#include <pthread.h>
#include <string.h>

#include "common/common.h"
#include "common/threads.h"
#include "messages/transfer.h"
#include "net/link_waiting.h"

#define KIND(mode) ((mode) & 3)
/* What one step copies at most, so that other threads soon get the lock. */
#define STEP_BYTES (256 << 10)

/* In the epoll set. Channels have higher numbers. */
enum { DOORBELL_TOKEN, TIMER_TOKEN };

enum { MESSAGE = 1, OFFER, ASK, DATA, WITHDRAW, CREDIT, PING, PONG, GOODBYE, PUSH, SKIP };

/* Little-endian. */
typedef struct {
    uint16_t type, key_size;
    uint32_t note_size;
    uint64_t ticket, size;
} frame_header;

/* The bytes from `start` to `end` are in use. */
typedef struct {
    char *data;
    uint64_t start, end, capacity;
} byte_buffer;

/* What waits under one key, for one peer or for any. */
typedef struct queue {
    table_node by_key;
    kf_peer *peer;
    struct queue *any;               /* the same key's queue for any peer, or NULL in that one */
    list messages, receives, sends;  /* unclaimed, unmatched and held: each oldest first */
    list senders, in_senders;        /* the queue for any peer lists those that have messages */
    list of_peer, in_noticed;
    list *returned_message, *returned_receive; /* the last put back, where the next search begins */
    kf_transfer *in_order;           /* the receive that the next message waits for */
    uint64_t references;
    int kind;
    uint32_t key_size;
    char key[];
} queue;

/* An incoming message, from its header on. */
typedef struct message {
    list in_queue, in_unfinished;
    table_node by_ticket;
    queue *queue;
    kf_channel *channel;
    kf_transfer *receive;
    uint64_t number, peer, ticket, size, received;
    uint64_t credit; /* to return once it is claimed */
    char *payload;   /* where the bytes go, or NULL if they are thrown away */
    int owns_payload, is_offered, is_asked, is_ruined, is_discarded;
    uint32_t note_size;
    char note[];
} message;

struct kf_peer {
    kf_mailbox *mailbox;
    kf_peer *real; /* if this turned out to be another spelling of its address */
    uint64_t number, references, held_bytes, unclaimed_bytes, held_sends;
    uint64_t urgent; /* transfers and sleeping threads that the background must serve promptly */
    int state, wanted;
    list transfers, channels, queues, in_peers, in_noticed;
    /* The first channel of each kind carries all sends, which keeps them in order. */
    kf_channel *sending[4];
    int has_had_channel[4];
};

struct kf_channel {
    table_node by_number;
    kf_mailbox *mailbox;
    kf_peer *peer;
    kf_link *link;
    kf_channel_state state;
    uint64_t references;
    int kind;
    list of_peer, in_channels, in_ready, in_held, in_unflushed, in_gathering;
    link_watcher watcher;
    int was_read;

    /* Reading */
    byte_buffer input;
    message *arriving;
    int was_short; /* the last read ahead */
    uint64_t payload_left, credit_granted, credit_used, credit_freed;
    list unfinished;

    /* Writing */
    byte_buffer head, signals;
    uint64_t body_left, credit, most_credit;
    kf_transfer *writing;
    list ready, starved; /* sends with a frame to write; small ones that were offered */
    uint64_t burst, last_send_ns; /* small sends in quick succession, from the loop */
    int is_full, is_leaving, has_framed_goodbye;
};

struct kf_mailbox {
    unsigned forks;
    int has_thread;
    int poller, doorbell, notifier, timer;
    pthread_t loop_thread, thread;
    _Atomic uint64_t contenders, admissions;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    int is_closing, is_closed, has_started, has_rung, is_notified, is_ticking;
    uint64_t last_number;
    kf_peer *any;
    table queues, tickets, offers, channels_by_number;
    queue *spare; /* the last to be emptied, which is usually the next to be used */
    list peers, channels, ready, held, unflushed, gathering;
    list ended, noticed_peers, noticed_queues;
};

/* What an unclaimed message takes of its receiver's memory, bookkeeping included. */
static inline uint64_t credit_cost(uint64_t key_size, uint64_t note_size, uint64_t size) {
    return size + key_size + note_size + 512;
}

static inline uint64_t largest_eager(uint64_t most_credit) {
    return most_credit / (KF_CREDIT_WINDOW / KF_LARGEST_EAGER);
}

static inline uint64_t message_cost(const message *incoming) {
    return credit_cost(incoming->queue->key_size, incoming->note_size, incoming->size);
}

/* Makes room for `size` more bytes. Returns 0 if memory is short. */
static inline int buffer_make_room(byte_buffer *b, uint64_t size) {
    if (b->start == b->end) b->start = b->end = 0;
    if (b->end + size <= b->capacity) return 1;
    if (b->start) memmove(b->data, b->data + b->start, b->end - b->start);
    b->end -= b->start, b->start = 0;
    if (b->end + size <= b->capacity) return 1;
    char *grown = realloc(b->data, 2 * b->end + size);
    if (grown) b->data = grown, b->capacity = 2 * b->end + size;
    return grown != NULL;
}

static inline int is_inherited(const kf_mailbox *m) { return m->forks != fork_count; }

/* Returns 0, and takes nothing, in a forked child. */
static inline int lock_mailbox(kf_mailbox *m) {
    if (is_inherited(m)) return 0;
    if (!pthread_mutex_trylock(&m->lock)) return 1;
    atomic_fetch_add(&m->contenders, 1);
    pthread_mutex_lock(&m->lock);
    atomic_fetch_sub(&m->contenders, 1);
    atomic_fetch_add(&m->admissions, 1);
    return 1;
}

/* mailbox.c */
void unlock_mailbox(kf_mailbox *m);
void notify_loop(kf_mailbox *m);
void notice_peer(kf_peer *peer);
void release_peer(kf_peer *peer);
void release_channel(kf_channel *c);
void end_channel(kf_channel *c);

/* transfer.c */
void begin_transfer(kf_transfer *t);
void wake_transfer(kf_transfer *t);
void end_transfer(kf_transfer *t, int state);
void withdraw_transfer(kf_transfer *t);
void fail_transfer(kf_transfer *t, int state);
void set_urgent(kf_transfer *t, int is_urgent);

/* matching.c */
queue *open_queue(kf_peer *peer, int kind, const char *key, uint32_t key_size);
void release_queue(queue *q);
void free_spare_queue(kf_mailbox *m);
void notice_queue(queue *q);
message *oldest_message(queue *q);
void keep_head(kf_transfer *t, const message *found);
void post_receive(kf_transfer *t);
void unpost_receive(kf_transfer *t);
void supply_buffer(kf_transfer *t, char *data, uint64_t size);
void take_message(kf_transfer *t);
void deliver_message(message *incoming);
void own_payload(message *incoming);
void complete_message(message *incoming);
void withdraw_message(message *incoming);

/* inbox.c. A step returns whether it got anywhere. */
int read_step(kf_channel *c);
int has_buffered_frame(const kf_channel *c);
void return_credit(message *incoming);
void free_message(message *incoming);
void drop_unfinished(kf_channel *c);

/* outbox.c */
int write_step(kf_channel *c);
void send_signal(kf_channel *c, int type, uint64_t ticket, uint64_t size);
void queue_send(kf_transfer *t, kf_channel *c);
void unqueue_send(kf_transfer *t);
void unqueue_all_sends(kf_channel *c);
void answer_send(kf_channel *c, const frame_header *answer);

/* gathering.c */
void flush_gathering(kf_channel *c);
void push_gathered(kf_channel *c);

/* driver.c */
void *serve_until_closed(void *mailbox);
void make_ready(kf_channel *c);
void flush_channels(kf_mailbox *m);
int drive_channels(kf_transfer *t, int is_look);
void hold_channels(kf_transfer *t);
void hand_over_channels(kf_transfer *t);
