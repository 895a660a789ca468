/* Matches messages to receives, at a cost that does not depend on how many wait.
 *
 * - Within a peer, kind and key, the oldest message goes to the oldest receive.
 * - A message is matched when its header arrives, so its payload lands in the receiver's buffer.
 * - A retracted receive puts its message back in its old place, with the bytes received so far.
 * - A withdrawn message puts its receive back in its old place. */
#include <sys/mman.h>

#include "kernels/copy.h"
#include "messages/state.h"
#include "records.h"

/* Returns it with a reference, or NULL if memory is short. */
queue *open_queue(kf_peer *peer, int kind, const char *key, uint32_t key_size) {
    kf_mailbox *m = peer->mailbox;
    uint64_t hash = kf_crc32c(key, key_size, 0) ^ (4 * peer->number + (uint64_t)kind) << 32;
    queue *q;
    for (table_node *node = NULL; (node = table_find(&m->queues, hash, node));) {
        q = ITEM(node, queue, by_key);
        if (q->peer == peer && q->key_size == key_size && !memcmp(q->key, key, key_size))
            return q->references++, q;
    }
    if (!(q = malloc(sizeof *q + key_size))) return NULL;
    *q = (queue){.peer = peer, .references = 1, .kind = kind, .key_size = key_size};
    if (peer != m->any && !(q->any = open_queue(m->any, kind, key, key_size))) return free(q), NULL;
    memcpy(q->key, key, key_size);
    list_init(&q->messages), list_init(&q->receives), list_init(&q->sends), list_init(&q->senders);
    peer->references++;
    list_add(&peer->queues, &q->of_peer);
    table_add(&m->queues, &q->by_key, hash);
    return q;
}

static void drop_reference(queue *q) {
    if (!q || --q->references) return;
    table_remove(&q->peer->mailbox->queues, &q->by_key);
    list_remove(&q->of_peer), list_remove(&q->in_noticed);
    drop_reference(q->any);
    release_peer(q->peer);
    free(q);
}

void free_spare_queue(kf_mailbox *m) {
    drop_reference(m->spare);
    m->spare = NULL;
}

void release_queue(queue *q) {
    kf_mailbox *m = q->peer->mailbox;
    if (q->references > 1 || m->is_closed) return drop_reference(q);
    free_spare_queue(m);
    m->spare = q;
}

/* Control messages have handlers, which the loop runs. */
void notice_queue(queue *q) {
    if (q->kind != KF_CONTROL || list_is_empty(&q->messages)) return;
    list_add(&q->peer->mailbox->noticed_queues, &q->in_noticed);
    notify_loop(q->peer->mailbox);
}

/* Puts an item back among those with lower and higher numbers, each `offset` bytes from its node.
 * Many may come back, oldest first, so the search begins at the last one if it can. */
static void put_back(list *head, list *node, ptrdiff_t offset, list **last) {
#define NUMBER(node) (*(uint64_t *)(void *)((char *)(node) + offset))
    list *place = *last && NUMBER(*last) < NUMBER(node) ? *last : head->next;
    while (place != head && NUMBER(place) < NUMBER(node)) place = place->next;
    list_add(place, *last = node);
}

static void enqueue(message *incoming, int is_new) {
    queue *q = incoming->queue;
    ptrdiff_t offset = offsetof(message, number) - offsetof(message, in_queue);
    if (is_new) list_add(&q->messages, &incoming->in_queue);
    else put_back(&q->messages, &incoming->in_queue, offset, &q->returned_message);
    list_add(&q->any->senders, &q->in_senders);
    q->peer->unclaimed_bytes += message_cost(incoming);
}

static void dequeue_receive(kf_transfer *t) {
    if (t->queue && t->queue->returned_receive == &t->in_line) t->queue->returned_receive = NULL;
    list_remove(&t->in_line);
}

static void dequeue(message *incoming) {
    queue *q = incoming->queue;
    if (q->returned_message == &incoming->in_queue) q->returned_message = NULL;
    if (incoming->in_queue.next) q->peer->unclaimed_bytes -= message_cost(incoming);
    list_remove(&incoming->in_queue);
    if (list_is_empty(&q->messages)) list_remove(&q->in_senders);
}

/* The message that a receive on `q` would get now, or NULL. */
message *oldest_message(queue *q) {
    if (q->any) return q->in_order ? NULL : FIRST(&q->messages, message, in_queue);
    message *oldest = NULL;
    EACH(node, &q->senders) {
        message *first = oldest_message(ITEM(node, queue, in_senders));
        if (first && (!oldest || first->number < oldest->number)) oldest = first;
    }
    return oldest;
}

void keep_head(kf_transfer *t, const message *found) {
    size_t size = sizeof *found + found->note_size;
    if ((t->found = malloc(size))) memcpy(t->found, found, size);
}

static void move_payload(message *incoming, char *target, int is_own) {
    if (target && incoming->payload) copy_payload(target, incoming->payload, incoming->received);
    if (incoming->owns_payload) free(incoming->payload);
    incoming->payload = target, incoming->owns_payload = is_own;
}

/* Goes on in memory of the message's own. If there is none, its receiver will hear of that. */
void own_payload(message *incoming) {
    if (incoming->owns_payload || incoming->is_ruined) return;
    char *own = incoming->size < PTRDIFF_MAX ? malloc(incoming->size + 1) : NULL;
    /* As NumPy does. Page faults would otherwise take longer than the transfer. */
    if (own && incoming->size >= 4 << 20)
        madvise(own - (uintptr_t)own % 4096, incoming->size, MADV_HUGEPAGE);
    move_payload(incoming, own, own != NULL);
    incoming->is_ruined = !own && incoming->is_asked;
}

static int has_wrong_note(const kf_transfer *t, const message *incoming) {
    return t->note_size && ((t->data && t->size != incoming->size) ||
                            t->note_size > incoming->note_size ||
                            memcmp(t->note, incoming->note, t->note_size));
}

static void ask_for(message *incoming) {
    if (!incoming->is_asked) send_signal(incoming->channel, ASK, incoming->ticket, 0);
    incoming->is_asked = 1;
}

static void discard(message *incoming) {
    dequeue(incoming);
    if (!incoming->in_unfinished.next) return free_message(incoming);
    move_payload(incoming, NULL, 0);
    incoming->is_discarded = 1;
    if (incoming->is_offered) send_signal(incoming->channel, SKIP, incoming->ticket, 0);
}

static message *unclaim(kf_transfer *t) {
    message *incoming = t->message;
    if (incoming->queue->in_order == t) incoming->queue->in_order = NULL;
    incoming->receive = NULL, t->message = NULL;
    return incoming;
}

/* Ends a receive whose message is whole. Only its bytes prove that a wrong one was not withdrawn.
 * Taking them also ends the send, which two ranks that swap wrong arrays would both wait for. */
static void finish(kf_transfer *t) {
    message *incoming = t->message;
    if (has_wrong_note(t, incoming)) {
        keep_head(t, incoming);
        enqueue(unclaim(t), 0);
        if (t->mode & KF_DISPOSABLE) discard(incoming);
        return end_transfer(t, KF_WRONG_NOTE);
    }
    if (incoming->queue->in_order == t && !(t->mode & KF_UNTIL_TAKEN))
        incoming->queue->in_order = NULL;
    end_transfer(t, KF_TRANSFERRED);
}

/* Pairs the two, or ends the receive. */
static void claim(kf_transfer *t, message *incoming) {
    int is_right = !has_wrong_note(t, incoming), has_buffer = is_right && t->data;
    int asks = is_right && !t->data && t->mode & KF_ASKS_BUFFER && !incoming->is_asked &&
               incoming->size > KF_LARGEST_EAGER;
    int failure = t->is_abandoned                            ? KF_RETRACTED
                  : incoming->is_ruined                      ? KF_NO_MEMORY
                  : has_buffer && t->size < incoming->size ? KF_TOO_LARGE
                                                             : 0;
    if (!failure && !has_buffer && !asks) {
        own_payload(incoming);
        if (!incoming->payload) failure = KF_NO_MEMORY;
    }
    dequeue_receive(t);
    if (failure) {
        keep_head(t, incoming);
        if (incoming->is_ruined || (t->mode & KF_DISPOSABLE)) discard(incoming);
        return end_transfer(t, failure);
    }
    dequeue(incoming);
    incoming->receive = t, t->message = incoming;
    if (t->mode & KF_IN_ORDER) incoming->queue->in_order = t;
    if (has_buffer) move_payload(incoming, t->data, 0);
    return_credit(incoming);
    if (asks) atomic_store(&t->state, KF_NEEDS_BUFFER);
    else ask_for(incoming);
    if (incoming->in_unfinished.next) wake_transfer(t);
    else finish(t);
}

static void match(queue *q) {
    q->references++;
    for (message *incoming; (incoming = oldest_message(q));) {
        queue *from = incoming->queue;
        kf_transfer *named = FIRST(&from->receives, kf_transfer, in_line);
        kf_transfer *any = FIRST(&from->any->receives, kf_transfer, in_line);
        if (!named && !any) break;
        claim(named && (!any || named->number < any->number) ? named : any, incoming);
    }
    if (q->peer->state == KF_GONE && list_is_empty(&q->messages))
        EACH(node, &q->receives) fail_transfer(ITEM(node, kf_transfer, in_line), KF_PEER_GONE);
    notice_queue(q);
    release_queue(q);
}

void post_receive(kf_transfer *t) {
    list_add(&t->queue->receives, &t->in_line);
    match(t->queue);
}

void unpost_receive(kf_transfer *t) {
    dequeue_receive(t);
    if (!t->message) return;
    message *incoming = unclaim(t);
    queue *q = incoming->queue;
    q->references++;
    if (t->mode & KF_DISPOSABLE || t->mailbox->is_closed) {
        discard(incoming);
    } else {
        if (incoming->payload) own_payload(incoming);
        enqueue(incoming, 0);
    }
    match(q);
    release_queue(q);
}

void supply_buffer(kf_transfer *t, char *data, uint64_t size) {
    t->data = data, t->size = size, t->is_supplied = 1;
    move_payload(t->message, data, 0);
    ask_for(t->message);
    if (transfer_state(t) == KF_NEEDS_BUFFER) atomic_store(&t->state, KF_WAITING);
}

void take_message(kf_transfer *t) {
    queue *q = t->message->queue;
    int was_waited_for = q->in_order == t;
    message *incoming = unclaim(t);
    if (was_waited_for) match(q);
    free_message(incoming);
}

/* The message may have been freed when this returns, unless it is unfinished. */
void deliver_message(message *incoming) {
    enqueue(incoming, 1);
    match(incoming->queue);
}

void complete_message(message *incoming) {
    if (incoming->is_discarded) return free_message(incoming);
    if (!incoming->receive) return;
    queue *q = incoming->queue;
    q->references++;
    finish(incoming->receive);
    if (!list_is_empty(&q->messages)) match(q);
    release_queue(q);
}

/* Frees it. */
void withdraw_message(message *incoming) {
    kf_transfer *t = incoming->receive;
    dequeue(incoming);
    if (t) {
        unclaim(t);
        if (t->is_supplied) t->data = NULL, t->is_supplied = 0;
        atomic_store(&t->state, KF_WAITING);
        ptrdiff_t offset = offsetof(kf_transfer, number) - offsetof(kf_transfer, in_line);
        put_back(&t->queue->receives, &t->in_line, offset, &t->queue->returned_receive);
        match(t->queue);
        match(incoming->queue);
    }
    free_message(incoming);
}
