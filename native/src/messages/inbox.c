/* Reads a channel's frames, and holds the peer to its credit and to the limits.
 * Nothing is allocated for an offer's payload until a receive has claimed it. */
#include "kernels/copy.h"
#include "messages/state.h"

/* What is read along with a header gets copied twice, so this is only enough for small frames. */
#define READ_AHEAD 1024
/* A payload this large would not stay in cache, so it is written past it. */
#define SMALLEST_STREAMED (8 << 20)

static int refuse(kf_channel *c, const char *violation) {
    c->state.violation = violation;
    end_channel(c);
    return 0;
}

static int fail(kf_channel *c, int code) {
    c->state.read_error = code;
    end_channel(c);
    return 0;
}

static uint64_t offer_hash(const kf_channel *c, uint64_t ticket) {
    return ticket ^ c->by_number.hash << 40;
}

static message *find_offer(kf_channel *c, uint64_t ticket) {
    table_node *node = NULL;
    while ((node = table_find(&c->mailbox->offers, offer_hash(c, ticket), node)))
        if (ITEM(node, message, by_ticket)->channel == c) return ITEM(node, message, by_ticket);
    return NULL;
}

static void mark_finished(message *incoming) {
    kf_channel *c = incoming->channel;
    if (!incoming->in_unfinished.next) return;
    list_remove(&incoming->in_unfinished);
    if (incoming->is_offered) table_remove(&c->mailbox->offers, &incoming->by_ticket);
    if (c->arriving == incoming) c->arriving = NULL;
}

void return_credit(message *incoming) {
    kf_channel *c = incoming->channel;
    c->credit_freed += incoming->credit;
    incoming->credit = 0;
    /* In batches, or each message would cost a frame back. */
    if (c->credit_freed < KF_CREDIT_WINDOW / 8) return;
    send_signal(c, CREDIT, 0, c->credit_freed);
    c->credit_used -= c->credit_freed;
    c->credit_freed = 0;
}

void free_message(message *incoming) {
    mark_finished(incoming);
    return_credit(incoming);
    if (incoming->owns_payload) free(incoming->payload);
    kf_peer *peer = incoming->queue->peer;
    peer->held_bytes -= message_cost(incoming);
    if (peer->state == KF_GONE) notice_peer(peer);
    release_queue(incoming->queue);
    release_channel(incoming->channel);
    free(incoming);
}

/* Later messages of the same key go too, since one of them could pass for the unfinished one. */
void drop_unfinished(kf_channel *c) {
    for (message *cut; (cut = FIRST(&c->unfinished, message, in_unfinished));) {
        list *waiting = &cut->queue->messages;
        while (!cut->is_discarded && !list_is_empty(waiting) &&
               ITEM(waiting->previous, message, in_queue)->number > cut->number)
            withdraw_message(ITEM(waiting->previous, message, in_queue));
        withdraw_message(cut);
    }
}

/* The whole payload follows, on the sender's credit. */
static int begin_eager(kf_channel *c, message *incoming) {
    uint64_t cost = message_cost(incoming);
    /* The receive of a larger offer may be waiting for its buffer, so that is never pushed. */
    uint64_t largest = incoming->is_offered ? KF_LARGEST_EAGER : largest_eager(c->credit_granted);
    if (incoming->size > largest || c->credit_used + cost > c->credit_granted) return 0;
    c->credit_used += incoming->credit = cost;
    c->arriving = incoming, c->payload_left = incoming->size;
    return incoming->is_asked = 1;
}

static int on_announcement(kf_channel *c, const frame_header *h, const char *key) {
    if (h->type == OFFER && find_offer(c, h->ticket)) return refuse(c, "a repeated offer");
    if (c->kind == KF_CONTROL && h->size > KF_LARGEST_CONTROL)
        return refuse(c, "a control message that is too large");
    message *incoming = malloc(sizeof *incoming + h->note_size);
    queue *q = incoming ? open_queue(c->peer, c->kind, key, h->key_size) : NULL;
    if (!q) return free(incoming), fail(c, ENOMEM);
    zero_bytes(incoming, sizeof *incoming);
    incoming->queue = q, incoming->channel = c;
    incoming->number = ++c->mailbox->last_number, incoming->peer = c->peer->number;
    incoming->ticket = h->ticket, incoming->size = h->size, incoming->note_size = h->note_size;
    incoming->is_offered = h->type == OFFER;
    memcpy(incoming->note, key + h->key_size, h->note_size);
    c->references++, c->peer->held_bytes += message_cost(incoming);
    list_add(&c->unfinished, &incoming->in_unfinished);
    if (h->type == OFFER)
        table_add(&c->mailbox->offers, &incoming->by_ticket, offer_hash(c, h->ticket));
    else if (!begin_eager(c, incoming)) return refuse(c, "a message without the credit for it");
    deliver_message(incoming);
    return 1;
}

static int on_payload(kf_channel *c, const frame_header *h) {
    message *offer = find_offer(c, h->ticket);
    if (h->type == PUSH) {
        if (!offer || offer->received || h->size != offer->size || !begin_eager(c, offer))
            return refuse(c, "a message without the credit for it");
        if (offer->receive) return_credit(offer);
        return 1;
    }
    if (!offer || !offer->is_asked || h->size > offer->size - offer->received)
        return refuse(c, "data that nobody asked for");
    c->arriving = offer, c->payload_left = h->size;
    return 1;
}

static int on_frame(kf_channel *c, const frame_header *h, const char *key) {
    message *offer;
    switch (h->type) {
    case MESSAGE:
    case OFFER: return on_announcement(c, h, key);
    case DATA:
    case PUSH: return on_payload(c, h);
    case ASK:
    case SKIP:
    case PONG: answer_send(c, h); return 1;
    case CREDIT:
        if (h->ticket > c->most_credit) c->most_credit = h->ticket;
        c->credit = smaller(c->credit + h->size, c->most_credit);
        return 1;
    case PING: send_signal(c, PONG, h->ticket, 0); return 1;
    case WITHDRAW:
        if (!(offer = find_offer(c, h->ticket)))
            return refuse(c, "a withdrawal of something never offered");
        withdraw_message(offer);
        return 1;
    case GOODBYE: c->state.heard_goodbye = 1; return refuse(c, NULL);
    default: return refuse(c, "a frame of an unknown type");
    }
}

static uint64_t receive(kf_channel *c, char *target, uint64_t size) {
    int64_t count = kf_link_receive(c->link, target, size);
    return count < 0 ? (uint64_t)fail(c, (int)-count) : (uint64_t)count;
}

static int read_ahead(kf_channel *c, uint64_t size) {
    if (!buffer_make_room(&c->input, size)) return fail(c, ENOMEM);
    uint64_t count = receive(c, c->input.data + c->input.end, size);
    c->input.end += count;
    c->was_short = count < size;
    return count > 0;
}

static int read_payload(kf_channel *c) {
    message *incoming = c->arriving;
    byte_buffer *input = &c->input;
    if (!incoming->payload && !incoming->is_discarded) own_payload(incoming);
    char *target = incoming->payload ? incoming->payload + incoming->received : NULL;
    uint64_t count = smaller(c->payload_left, input->end - input->start);
    if (count) {
        if (target) memcpy(target, input->data + input->start, count);
        input->start += count;
    } else if (c->payload_left) {
        if (!target) return read_ahead(c, smaller(c->payload_left, STEP_BYTES / 4));
        c->link->streams_input = incoming->size >= SMALLEST_STREAMED;
        if (!(count = receive(c, target, smaller(c->payload_left, STEP_BYTES)))) return 0;
    }
    incoming->received += count;
    if ((c->payload_left -= count)) return 1;
    c->arriving = NULL;
    if (incoming->received == incoming->size) mark_finished(incoming), complete_message(incoming);
    return 1;
}

/* How many more bytes the next header, key and note take. 0 also if they are too long to exist. */
static uint64_t missing_bytes(const byte_buffer *input, frame_header *h) {
    uint64_t have = input->end - input->start;
    if (have < sizeof *h) return sizeof *h - have;
    memcpy(h, input->data + input->start, sizeof *h);
    if (h->key_size > KF_LONGEST_KEY || h->note_size > KF_LONGEST_NOTE) h->type = 0;
    uint64_t needed = sizeof *h + h->key_size + h->note_size;
    return h->type && have < needed ? needed - have : 0;
}

int has_buffered_frame(const kf_channel *c) {
    if (c->arriving) return c->input.start < c->input.end;
    return !missing_bytes(&c->input, &(frame_header){0});
}

int read_step(kf_channel *c) {
    if (c->state.has_ended) return 0;
    if (c->arriving) return read_payload(c);
    frame_header h = {0};
    uint64_t missing = missing_bytes(&c->input, &h);
    if (missing && !read_ahead(c, missing > READ_AHEAD ? missing : READ_AHEAD)) return 0;
    if (missing && missing_bytes(&c->input, &h)) return 1;
    if (!h.type) return refuse(c, "a malformed frame");
    const char *key = c->input.data + c->input.start + sizeof h;
    c->input.start += sizeof h + h.key_size + h.note_size;
    if (on_frame(c, &h, key) && c->arriving) read_payload(c);
    return 1;
}
