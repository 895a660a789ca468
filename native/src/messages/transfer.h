/* One send, receive or ping, in memory that its caller owns.
 *
 * A message has a key, which matching goes by, and a note, which describes its payload. */
#pragma once
#include <stdatomic.h>

#include "common/list.h"
#include "common/table.h"
#include "mailbox.h"

typedef struct kf_transfer {
    /* The caller fills these in, zeroes the rest, and keeps what they point to until it ends. */
    int mode;
    const char *key, *note; /* a receive's note is what its message's must begin with */
    uint32_t key_size, note_size;
    char *data; /* NULL for a receive that takes any size */
    uint64_t size;

    _Atomic int state;
    kf_mailbox *mailbox;
    kf_peer *peer;
    list of_peer, in_line, in_ended;
    int is_urgent, is_watched, sleepers;
    struct queue *queue;
    uint64_t number; /* its place among receives, or its ticket */

    kf_channel *channel;
    table_node by_ticket;
    uint64_t position, ping_ns;
    int has_ticket, has_last_frame;
    char *copy;

    struct message *message; /* claimed, until it is taken */
    struct message *found;   /* a copy of the head of one that was not */
    int is_supplied, is_abandoned;
} kf_transfer;

/* What is known of a receive's message. The note is the caller's to free. */
typedef struct {
    uint64_t number, peer, size, received;
    char *note;
    uint32_t note_size;
} kf_arrival;

static inline int transfer_state(const kf_transfer *t) {
    return atomic_load_explicit(&t->state, memory_order_acquire);
}

/* Whether the calling thread may block on this peer's transfers. */
int transfer_may_wait(const kf_peer *peer);
/* Begins it. Afterwards it must be given to transfer_free. */
void transfer_post(kf_transfer *t, kf_peer *peer);
/* Moves bytes until its state is not KF_WAITING, for at most so long. Returns that state.
 * With `yields`, it leaves the core to others while nothing moves. */
int transfer_wait(kf_transfer *t, uint64_t nanoseconds, int yields);
/* Has the loop collect it when its state is not KF_WAITING. Returns the state now. */
int transfer_watch(kf_transfer *t);
/* Ends a send's KF_HELD. */
void transfer_release(kf_transfer *t);
/* Returns 0 if the receive has no message, or memory is short. */
int transfer_arrival(kf_transfer *t, kf_arrival *arrival);
/* Gives a buffer to a receive with none, if it still has the message of this number and size. */
int transfer_supply(kf_transfer *t, uint64_t number, char *data, uint64_t size);
/* Ends a receive's claim on the message that it has. Returns the payload if it had no buffer, which
 * the caller must free. */
char *transfer_take(kf_transfer *t, uint64_t *size, uint64_t *peer);
/* Lets go of the buffer. A send arrives whole or not at all, and a message that was not taken
 * stays. A KF_DISPOSABLE receive goes on waiting, to discard its message. */
void transfer_retract(kf_transfer *t);
void transfer_free(kf_transfer *t);

/* For the loop: moves bytes, unless the mailbox has a thread. */
void mailbox_turn(kf_mailbox *mailbox);
/* Gives up to `most` watched transfers, and returns how many. */
int mailbox_collect(kf_mailbox *mailbox, kf_transfer **ended, int most, int *has_notices);
