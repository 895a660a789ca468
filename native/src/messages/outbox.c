/* Writes a channel's frames.
 *
 * - Messages are announced in the order of their sends: whole while they are small and credit
 *   lasts, otherwise as an offer, whose payload stays in the caller's buffer.
 * - An offer's payload goes when the receiver asks, or, if it is small, when credit is back.
 * - A send is done when its last byte has been written.
 * - A retracted send arrives whole or not at all, and its buffer is never read again. */
#include "messages/state.h"

/* A large message goes in chunks, so that others can pass it and its sender can give up. */
#define CHUNK (1 << 20)
/* Up to these sizes, copying a payload behind its header is cheaper than a second write. */
#define JOINED_ON_RINGS 512
#define JOINED_ON_SOCKETS (32 << 10)

static void append(kf_channel *c, byte_buffer *b, const void *data, uint64_t size) {
    if (!size) return;
    if (buffer_make_room(b, size)) memcpy(b->data + b->end, data, size), b->end += size;
    else c->state.write_error = ENOMEM;
}

/* A bare header, which goes ahead of every frame that has not begun. */
void send_signal(kf_channel *c, int type, uint64_t ticket, uint64_t size) {
    if (c->has_framed_goodbye || c->state.has_ended) return;
    frame_header h = {.type = (uint16_t)type, .ticket = ticket, .size = size};
    append(c, &c->signals, &h, sizeof h);
    list_add(&c->mailbox->unflushed, &c->in_unflushed);
}

void queue_send(kf_transfer *t, kf_channel *c) {
    t->channel = c;
    list_add(&c->ready, &t->in_line);
    list_add(&c->mailbox->unflushed, &c->in_unflushed);
}

void unqueue_send(kf_transfer *t) {
    kf_channel *c = t->channel;
    list_remove(&t->in_line);
    if (!c) return;
    if (c->writing == t) {
        /* A frame that has begun must end, so the rest of it goes from a copy. */
        if (!c->state.has_ended)
            append(c, &c->head, t->data + t->position - c->body_left, c->body_left);
        c->writing = NULL, c->body_left = 0;
    }
    if (t->has_ticket) {
        table_remove(&c->mailbox->tickets, &t->by_ticket);
        if (t->mode & KF_SENDS && !t->has_last_frame) send_signal(c, WITHDRAW, t->number, 0);
    }
    t->channel = NULL, t->has_ticket = 0;
}

/* Its transfer may since have been retracted, or have gone ahead on credit. */
void answer_send(kf_channel *c, const frame_header *answer) {
    table_node *node = table_find(&c->mailbox->tickets, answer->ticket, NULL);
    kf_transfer *t = node ? ITEM(node, kf_transfer, by_ticket) : NULL;
    if (!t || t->channel != c || t->has_last_frame) return;
    if (!(t->mode & (answer->type == PONG ? KF_PINGS : KF_SENDS))) return;
    if (answer->type == ASK) {
        list_remove(&t->in_line);
        queue_send(t, c);
        return wake_transfer(t);
    }
    t->ping_ns = now_ns() - t->ping_ns;
    unqueue_send(t);
    end_transfer(t, KF_TRANSFERRED);
}

static uint64_t cost_of(const kf_transfer *t) {
    return credit_cost(t->key_size, t->note_size, t->size);
}

static void frame_transfer(kf_channel *c, kf_transfer *t, int type) {
    int announces = type == MESSAGE || type == OFFER;
    uint64_t size = type == DATA ? smaller(t->size - t->position, CHUNK) : t->size;
    frame_header h = {(uint16_t)type, announces ? (uint16_t)t->key_size : 0,
                      announces ? t->note_size : 0, t->number, size};
    append(c, &c->head, &h, sizeof h);
    append(c, &c->head, t->key, h.key_size);
    append(c, &c->head, t->note, h.note_size);
    list_remove(&t->in_line);
    if (type == OFFER || type == PING) {
        table_add(&c->mailbox->tickets, &t->by_ticket, t->number);
        t->has_ticket = 1;
        if (type == PING) t->ping_ns = now_ns();
        else if (size <= KF_LARGEST_EAGER) list_add(&c->starved, &t->in_line);
        return;
    }
    if (type != DATA) c->credit -= cost_of(t);
    uint64_t joined = smaller(size, c->link->outgoing ? JOINED_ON_RINGS : JOINED_ON_SOCKETS);
    append(c, &c->head, t->data + t->position, joined);
    c->writing = t, c->body_left = size - joined;
    t->has_last_frame = (t->position += size) == t->size;
    if (!t->has_last_frame) list_add(&c->ready, &t->in_line);
}

void unqueue_all_sends(kf_channel *c) {
    EACH(node, &c->peer->transfers) {
        kf_transfer *t = ITEM(node, kf_transfer, of_peer);
        if (t->channel == c) unqueue_send(t);
    }
}

/* Returns 0 if there is nothing to write. */
static int begin_frame(kf_channel *c) {
    kf_transfer *t;
    if (c->signals.start < c->signals.end) {
        byte_buffer empty = c->head;
        c->head = c->signals, c->signals = empty;
    } else if ((t = FIRST(&c->starved, kf_transfer, in_line)) && cost_of(t) <= c->credit) {
        frame_transfer(c, t, PUSH);
    } else if ((t = FIRST(&c->ready, kf_transfer, in_line)) && !c->has_framed_goodbye) {
        /* Small messages keep the credit of a short link, so what runs there cannot hang here. */
        uint64_t needed = cost_of(t) + (t->size > KF_LARGEST_EAGER ? KF_CREDIT_WINDOW : 0);
        int is_eager = t->size <= largest_eager(c->most_credit) && needed <= c->credit;
        int type = t->has_ticket ? DATA : is_eager ? MESSAGE : OFFER;
        frame_transfer(c, t, t->mode & KF_PINGS ? PING : type);
    } else if (c->is_leaving && !c->has_framed_goodbye) {
        unqueue_all_sends(c);
        send_signal(c, GOODBYE, 0, 0);
        c->has_framed_goodbye = 1;
        return begin_frame(c);
    } else {
        if (c->has_framed_goodbye && !c->state.said_goodbye)
            c->state.said_goodbye = 1, notice_peer(c->peer);
        return 0;
    }
    return !c->state.write_error;
}

static uint64_t send_bytes(kf_channel *c, const char *data, uint64_t size) {
    int64_t count = kf_link_send(c->link, data, size);
    if (count < 0) c->state.write_error = (int)-count;
    c->is_full = !count;
    return count > 0 ? (uint64_t)count : 0;
}

int write_step(kf_channel *c) {
    byte_buffer *head = &c->head;
    if (c->state.has_ended || c->state.write_error) return 0;
    if (head->start == head->end && !c->body_left && !begin_frame(c)) return c->is_full = 0;
    uint64_t count;
    kf_transfer *t = c->writing;
    if (head->start < head->end) {
        head->start += count = send_bytes(c, head->data + head->start, head->end - head->start);
    } else {
        const char *body = t->data + t->position - c->body_left;
        c->body_left -= count = send_bytes(c, body, smaller(c->body_left, STEP_BYTES));
    }
    if (t && head->start == head->end && !c->body_left) {
        c->writing = NULL;
        if (t->has_last_frame) unqueue_send(t), end_transfer(t, KF_TRANSFERRED);
    }
    return count > 0;
}
