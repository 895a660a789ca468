/* The life of a transfer: posting it, ending it, and what its caller may do in between. */
#include "kernels/copy.h"
#include "messages/state.h"

/* How far a probe reads, if no message of its key has come yet. */
#define PROBE_STEPS 256
#define LARGEST_GATHERED 1024

void set_urgent(kf_transfer *t, int is_urgent) {
    t->peer->urgent += (uint64_t)(is_urgent - t->is_urgent);
    t->is_urgent = is_urgent;
}

/* Its state has changed, or its payload has begun to move. */
void wake_transfer(kf_transfer *t) {
    if (t->sleepers) pthread_cond_broadcast(&t->mailbox->changed);
    if (!t->is_watched || transfer_state(t) == KF_WAITING) return;
    t->is_watched = 0;
    list_add(&t->mailbox->ended, &t->in_ended);
    notify_loop(t->mailbox);
}

static void leave_queue(kf_transfer *t) {
    if (t->queue) release_queue(t->queue);
    t->queue = NULL;
}

/* It must be in no line, and on no channel. */
void end_transfer(kf_transfer *t, int state) {
    list_remove(&t->of_peer);
    set_urgent(t, 0);
    leave_queue(t);
    if (t->copy) free(t->copy), t->copy = NULL;
    atomic_store_explicit(&t->state, state, memory_order_release);
    wake_transfer(t);
}

static void want_channel(kf_peer *peer, int kind) {
    if (peer->wanted & 1 << kind) return;
    peer->wanted |= 1 << kind;
    notice_peer(peer);
}

/* Without a channel, it waits among its peer's transfers for the first one. */
static void dispatch(kf_transfer *t) {
    kf_channel *c = t->peer->sending[KIND(t->mode)];
    if (c) queue_send(t, c);
    else if (!t->peer->has_had_channel[KIND(t->mode)]) want_channel(t->peer, KIND(t->mode));
}

static void dispatch_released(queue *q) {
    q->references++;
    for (kf_transfer *t; (t = FIRST(&q->sends, kf_transfer, in_line)) && !(t->mode & KF_HELD);) {
        list_remove(&t->in_line);
        leave_queue(t);
        t->peer->held_sends--;
        dispatch(t);
    }
    release_queue(q);
}

/* Takes it out of every line, and off its channel or its message. */
void withdraw_transfer(kf_transfer *t) {
    if (t->mode & KF_RECEIVES) {
        unpost_receive(t);
    } else {
        unqueue_send(t);
        if (t->queue) t->peer->held_sends--, dispatch_released(t->queue);
    }
    leave_queue(t);
    list_remove(&t->of_peer);
}

void fail_transfer(kf_transfer *t, int state) {
    withdraw_transfer(t);
    end_transfer(t, state);
}

static void begin_send(kf_transfer *t) {
    kf_peer *peer = t->peer;
    if (peer->state != KF_PRESENT) return end_transfer(t, KF_PEER_GONE);
    if (!(t->mode & KF_HELD) && !peer->held_sends) return dispatch(t);
    if (!(t->queue = open_queue(peer, KIND(t->mode), t->key, t->key_size)))
        return end_transfer(t, KF_NO_MEMORY);
    peer->held_sends++;
    list_add(&t->queue->sends, &t->in_line);
    dispatch_released(t->queue);
}

static void begin_receive(kf_transfer *t) {
    kf_peer *peer = t->peer;
    if (!(t->queue = open_queue(peer, KIND(t->mode), t->key, t->key_size)))
        return end_transfer(t, KF_NO_MEMORY);
    if (t->mode & KF_PROBES) {
        for (int step = 0; step < PROBE_STEPS; step++)
            if (oldest_message(t->queue) || !drive_channels(t, 1)) break;
        message *found = oldest_message(t->queue);
        if (found) keep_head(t, found);
        int absence = peer->state == KF_GONE ? KF_PEER_GONE : KF_NO_MESSAGE;
        end_transfer(t, found ? KF_TRANSFERRED : absence);
    } else {
        post_receive(t);
    }
    if (transfer_state(t) == KF_TRANSFERRED) return;
    /* Only a connection can tell of the peer's death. */
    if (peer->number && peer->state == KF_PRESENT && list_is_empty(&peer->channels))
        want_channel(peer, KF_WATCH);
}

void begin_transfer(kf_transfer *t) {
    t->number = ++t->mailbox->last_number;
    list_add(&t->peer->transfers, &t->of_peer);
    set_urgent(t, t->mode & KF_UNATTENDED || t->is_watched || t->sleepers);
    if (t->mailbox->is_closing) end_transfer(t, KF_CLOSED);
    else if (t->mode & (KF_SENDS | KF_PINGS)) begin_send(t);
    else begin_receive(t);
}

static void go_on_from_copy(kf_transfer *t) {
    char *copy = malloc(t->size + 1);
    if (!copy) return fail_transfer(t, KF_NO_MEMORY);
    copy_payload(copy, t->data, t->size);
    t->data = t->copy = copy;
}

int transfer_may_wait(const kf_peer *peer) {
    return !is_inherited(peer->mailbox) &&
           !pthread_equal(pthread_self(), peer->mailbox->loop_thread);
}

void transfer_post(kf_transfer *t, kf_peer *peer) {
    kf_mailbox *m = t->mailbox = peer->mailbox;
    if (!lock_mailbox(m)) return atomic_store(&t->state, KF_CLOSED);
    while (peer->real) peer = peer->real;
    (t->peer = peer)->references++;
    begin_transfer(t);
    int may_gather = !m->has_thread && t->mode & KF_SENDS && t->size <= LARGEST_GATHERED;
    if (may_gather && t->channel && t->channel->link->resumable) flush_gathering(t->channel);
    flush_channels(m);
    if (t->mode & KF_COPIES && transfer_state(t) == KF_WAITING) go_on_from_copy(t);
    if (t->mode & KF_RECEIVES && !(t->mode & KF_UNATTENDED)) hold_channels(t);
    /* An attended transfer's caller is about to move the bytes itself. */
    if (t->is_urgent) hand_over_channels(t);
    unlock_mailbox(m);
}

int transfer_watch(kf_transfer *t) {
    if (!lock_mailbox(t->mailbox)) return transfer_state(t);
    int state = transfer_state(t);
    if (state == KF_WAITING) t->is_watched = 1, set_urgent(t, 1), hand_over_channels(t);
    unlock_mailbox(t->mailbox);
    return state;
}

void transfer_release(kf_transfer *t) {
    if (!lock_mailbox(t->mailbox)) return;
    t->mode &= ~KF_HELD;
    if (t->queue) dispatch_released(t->queue), hand_over_channels(t);
    unlock_mailbox(t->mailbox);
}

int transfer_arrival(kf_transfer *t, kf_arrival *arrival) {
    if (!lock_mailbox(t->mailbox)) return 0;
    const message *found = t->message ? t->message : t->found;
    char *note = found ? malloc(found->note_size + 1) : NULL;
    if (note)
        *arrival = (kf_arrival){found->number,   found->peer, found->size,
                                found->received, memcpy(note, found->note, found->note_size),
                                found->note_size};
    unlock_mailbox(t->mailbox);
    return note != NULL;
}

int transfer_supply(kf_transfer *t, uint64_t number, char *data, uint64_t size) {
    if (!lock_mailbox(t->mailbox)) return 0;
    int fits = !t->data && t->message && t->message->number == number && t->message->size == size;
    if (fits) supply_buffer(t, data, size);
    unlock_mailbox(t->mailbox);
    return fits;
}

char *transfer_take(kf_transfer *t, uint64_t *size, uint64_t *peer) {
    char *payload = NULL;
    if (!lock_mailbox(t->mailbox)) return NULL;
    message *incoming = t->message;
    if (incoming && transfer_state(t) == KF_TRANSFERRED) {
        *size = incoming->size, *peer = incoming->peer;
        if (incoming->owns_payload) payload = incoming->payload, incoming->owns_payload = 0;
        take_message(t);
    }
    unlock_mailbox(t->mailbox);
    return payload;
}

static void retract(kf_transfer *t) {
    if (t->message || transfer_state(t) < KF_TRANSFERRED) fail_transfer(t, KF_RETRACTED);
}

void transfer_retract(kf_transfer *t) {
    if (!lock_mailbox(t->mailbox)) return;
    if (t->mode & KF_DISPOSABLE && !t->message) t->is_abandoned = 1, t->data = NULL;
    else retract(t);
    unlock_mailbox(t->mailbox);
}

void transfer_free(kf_transfer *t) {
    if (!lock_mailbox(t->mailbox)) return;
    retract(t);
    list_remove(&t->in_ended);
    free(t->found);
    release_peer(t->peer);
    unlock_mailbox(t->mailbox);
}
