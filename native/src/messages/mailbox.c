/* Opens and closes a mailbox, its peers and its channels, and tells the loop what to look at. */
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "messages/state.h"

static void close_descriptors(kf_mailbox *m) {
    int *descriptors[] = {&m->poller, &m->doorbell, &m->notifier, &m->timer};
    for (int i = 0; i < 4; i++)
        if (*descriptors[i] >= 0) close(*descriptors[i]), *descriptors[i] = -1;
}

static int poll_for(kf_mailbox *m, int fd, uint64_t token) {
    struct epoll_event event = {EPOLLIN, {.u64 = token}};
    return fd >= 0 && !epoll_ctl(m->poller, EPOLL_CTL_ADD, fd, &event);
}

static int open_descriptors(kf_mailbox *m) {
    int flags = EFD_CLOEXEC | EFD_NONBLOCK;
    if ((m->poller = epoll_create1(EPOLL_CLOEXEC)) < 0) return 0;
    if (!poll_for(m, m->doorbell = eventfd(0, flags), DOORBELL_TOKEN)) return 0;
    if (!m->has_thread) return 1;
    m->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return poll_for(m, m->timer, TIMER_TOKEN) && (m->notifier = eventfd(0, flags)) >= 0;
}

kf_mailbox *kf_mailbox_new(int has_thread) {
    kf_mailbox *m = malloc(sizeof *m);
    if (!m) return NULL;
    *m = (kf_mailbox){.forks = fork_count,
                      .has_thread = has_thread,
                      .poller = -1, .doorbell = -1, .notifier = -1, .timer = -1,
                      .loop_thread = pthread_self(),
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .last_number = TIMER_TOKEN};
    list *lists[] = {&m->peers, &m->channels,      &m->ready,
                     &m->held,  &m->unflushed,     &m->gathering,
                     &m->ended, &m->noticed_peers, &m->noticed_queues};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) list_init(lists[i]);
    init_monotonic_condition(&m->changed);
    if (open_descriptors(m) && (m->any = kf_peer_new(m, 0))) return m;
    int error = errno;
    close_descriptors(m);
    free(m);
    errno = error;
    return NULL;
}

kf_peer *kf_mailbox_any_peer(kf_mailbox *m) { return m->any; }

int kf_mailbox_descriptor(kf_mailbox *m) { return m->has_thread ? m->notifier : m->poller; }

void unlock_mailbox(kf_mailbox *m) {
    if (!list_is_empty(&m->unflushed)) flush_channels(m);
    int is_unused = list_is_empty(&m->peers);
    pthread_mutex_unlock(&m->lock);
    if (!is_unused) return;
    table *tables[] = {&m->queues, &m->tickets, &m->offers, &m->channels_by_number};
    for (int i = 0; i < 4; i++) free(tables[i]->buckets);
    free(m);
}

void notify_loop(kf_mailbox *m) {
    if (m->is_notified || m->is_closed) return;
    m->is_notified = 1;
    signal_eventfd(m->has_thread ? m->notifier : m->doorbell);
}

void notice_peer(kf_peer *peer) {
    list_add(&peer->mailbox->noticed_peers, &peer->in_noticed);
    notify_loop(peer->mailbox);
}

int mailbox_collect(kf_mailbox *m, kf_transfer **ended, int most, int *has_notices) {
    int count = 0;
    if (!lock_mailbox(m)) return 0;
    if (m->has_thread && !m->is_closed) eventfd_read(m->notifier, &(eventfd_t){0});
    for (; count < most && (ended[count] = FIRST(&m->ended, kf_transfer, in_ended)); count++)
        list_remove(&ended[count]->in_ended);
    *has_notices = !list_is_empty(&m->noticed_peers) || !list_is_empty(&m->noticed_queues);
    m->is_notified = 0;
    unlock_mailbox(m);
    return count;
}

int kf_mailbox_take_notice(kf_mailbox *m, kf_notice *notice) {
    if (!lock_mailbox(m)) return 0;
    queue *q = FIRST(&m->noticed_queues, queue, in_noticed);
    kf_peer *peer = q ? q->peer : FIRST(&m->noticed_peers, kf_peer, in_noticed);
    if (q) {
        list_remove(&q->in_noticed);
        memcpy(notice->key, q->key, q->key_size);
        notice->peer = peer->number, notice->key_size = (int)q->key_size;
    } else if (peer) {
        list_remove(&peer->in_noticed);
        notice->peer = peer->number, notice->key_size = -1, notice->wanted = peer->wanted;
        peer->wanted = 0;
    }
    unlock_mailbox(m);
    return peer != NULL;
}

void kf_mailbox_repeat_notices(kf_mailbox *m, const char *key, uint32_t key_size) {
    if (!lock_mailbox(m)) return;
    queue *any = open_queue(m->any, KF_CONTROL, key, key_size);
    if (any) {
        EACH(node, &any->senders) notice_queue(ITEM(node, queue, in_senders));
        release_queue(any);
    }
    unlock_mailbox(m);
}

/* Ends those that `is_spared` does not save. Newest first, since an older one that goes could
 * otherwise pass its message to a later one, or release it. */
static void fail_transfers(kf_peer *peer, int state, int (*is_spared)(kf_transfer *, int),
                           int kind) {
    list spared;
    list_init(&spared);
    while (!list_is_empty(&peer->transfers)) {
        kf_transfer *t = ITEM(peer->transfers.previous, kf_transfer, of_peer);
        if (is_spared(t, kind)) {
            list_remove(&t->of_peer);
            list_add(spared.next, &t->of_peer);
        } else {
            fail_transfer(t, state);
        }
    }
    EACH(node, &spared) list_remove(node), list_add(&peer->transfers, node);
}

static int can_be_flushed(kf_transfer *t, int kind) {
    (void)kind;
    return t->mode & KF_SENDS && t->channel;
}

static int needs_no_dial(kf_transfer *t, int kind) {
    if (t->mode & KF_RECEIVES) return !list_is_empty(&t->peer->channels);
    return KIND(t->mode) != kind;
}

void kf_mailbox_begin_closing(kf_mailbox *m) {
    if (!lock_mailbox(m)) return;
    m->is_closing = 1;
    free_spare_queue(m);
    for (list *node = m->peers.next; node != &m->peers; node = node->next)
        if (!list_is_empty(&ITEM(node, kf_peer, in_peers)->transfers))
            fail_transfers(ITEM(node, kf_peer, in_peers), KF_CLOSED, can_be_flushed, 0);
    unlock_mailbox(m);
}

static uint64_t drop_messages(kf_peer *peer, kf_notice *dropped) {
    EACH(node, &peer->queues) {
        queue *q = ITEM(node, queue, of_peer);
        if (list_is_empty(&q->messages)) continue;
        dropped->wanted = q->kind, dropped->key_size = (int)q->key_size;
        memcpy(dropped->key, q->key, q->key_size);
        uint64_t count = 0;
        for (q->references++; !list_is_empty(&q->messages); count++)
            withdraw_message(FIRST(&q->messages, message, in_queue));
        release_queue(q);
        return count;
    }
    return 0;
}

void kf_mailbox_close(kf_mailbox *m) {
    kf_mailbox_begin_closing(m);
    if (!lock_mailbox(m)) return;
    int must_join = m->has_started && !m->is_closed;
    if (must_join) signal_eventfd(m->doorbell), pthread_cond_broadcast(&m->changed);
    m->is_closed = 1;
    while (!list_is_empty(&m->channels)) end_channel(FIRST(&m->channels, kf_channel, in_channels));
    unlock_mailbox(m);
    kf_mailbox_begin_closing(m);
    if (must_join) pthread_join(m->thread, NULL);
    lock_mailbox(m);
    /* A peer may go with its last message. */
    for (list *node = m->peers.next; node != &m->peers;) {
        kf_peer *peer = ITEM(node, kf_peer, in_peers);
        for (peer->references++; drop_messages(peer, &(kf_notice){0});) {
        }
        node = node->next;
        release_peer(peer);
    }
    close_descriptors(m);
    unlock_mailbox(m);
}

/* Peers */

kf_peer *kf_peer_new(kf_mailbox *m, uint64_t number) {
    kf_peer *peer = malloc(sizeof *peer);
    if (!peer) return NULL;
    *peer = (kf_peer){.mailbox = m, .number = number, .references = 1};
    list_init(&peer->transfers), list_init(&peer->channels), list_init(&peer->queues);
    if (lock_mailbox(m)) list_add(&m->peers, &peer->in_peers), unlock_mailbox(m);
    return peer;
}

void release_peer(kf_peer *peer) {
    if (--peer->references) return;
    list_remove(&peer->in_peers), list_remove(&peer->in_noticed);
    if (peer->real) release_peer(peer->real);
    free(peer);
}

void kf_peer_release(kf_peer *peer) {
    kf_mailbox *m = peer->mailbox;
    if (lock_mailbox(m)) release_peer(peer), unlock_mailbox(m);
}

/* Behind a receive that has yet to be taken, its message may be here already. */
static int has_message_waiting(kf_transfer *t, int kind) {
    (void)kind;
    return t->mode & KF_RECEIVES && !list_is_empty(&t->queue->messages);
}

void kf_peer_set_state(kf_peer *peer, int state) {
    if (!lock_mailbox(peer->mailbox)) return;
    if ((peer->state = state) == KF_GONE) {
        fail_transfers(peer, KF_PEER_GONE, has_message_waiting, 0);
        memset(peer->has_had_channel, 0, sizeof peer->has_had_channel);
    }
    unlock_mailbox(peer->mailbox);
}

kf_peer_load kf_peer_look(kf_peer *peer) {
    if (!lock_mailbox(peer->mailbox)) return (kf_peer_load){0};
    kf_peer_load load = {!list_is_empty(&peer->transfers), peer->held_bytes, peer->unclaimed_bytes};
    unlock_mailbox(peer->mailbox);
    return load;
}

uint64_t kf_peer_drop_messages(kf_peer *peer, kf_notice *dropped) {
    if (!lock_mailbox(peer->mailbox)) return 0;
    uint64_t count = drop_messages(peer, dropped);
    unlock_mailbox(peer->mailbox);
    return count;
}

void kf_peer_refuse(kf_peer *peer, int kind) {
    if (!lock_mailbox(peer->mailbox)) return;
    fail_transfers(peer, KF_REFUSED, needs_no_dial, kind);
    unlock_mailbox(peer->mailbox);
}

void kf_peer_merge(kf_peer *alias, kf_peer *real) {
    if (!lock_mailbox(alias->mailbox)) return;
    if (!alias->real) (alias->real = real)->references++;
    for (kf_transfer *t; (t = FIRST(&alias->transfers, kf_transfer, of_peer));) {
        withdraw_transfer(t);
        set_urgent(t, 0);
        (t->peer = real)->references++;
        release_peer(alias);
        begin_transfer(t);
        if (transfer_state(t) == KF_WAITING) hand_over_channels(t);
    }
    unlock_mailbox(alias->mailbox);
}

/* Channels */

kf_channel *kf_channel_open(kf_peer *peer, int kind, kf_link *link) {
    kf_mailbox *m = peer->mailbox;
    if (!lock_mailbox(m)) return errno = ECANCELED, NULL;
    int error = m->is_closed ? ECANCELED : 0;
    if (!error && m->has_thread && !m->has_started)
        m->has_started = !(error = start_thread(&m->thread, serve_until_closed, m));
    kf_channel *c = error ? NULL : malloc(sizeof *c);
    if (c) {
        *c = (kf_channel){.mailbox = m, .peer = peer, .link = link, .references = 1, .kind = kind,
                          .credit_granted = KF_CREDIT_WINDOW, .credit = KF_CREDIT_WINDOW,
                          .most_credit = KF_CREDIT_WINDOW};
        list_init(&c->unfinished), list_init(&c->ready), list_init(&c->starved);
        peer->references++;
        list_add(&peer->channels, &c->of_peer), list_add(&m->channels, &c->in_channels);
        table_add(&m->channels_by_number, &c->by_number, ++m->last_number);
        c->watcher = (link_watcher){.poller = m->poller, .token = m->last_number};
        if (link->window > KF_CREDIT_WINDOW && kind != KF_WATCH) {
            c->credit_granted = link->window;
            send_signal(c, CREDIT, link->window, link->window - KF_CREDIT_WINDOW);
        }
        make_ready(c);
    }
    if (c && !peer->has_had_channel[kind]) {
        peer->sending[kind] = c, peer->has_had_channel[kind] = 1;
        EACH(node, &peer->transfers) {
            kf_transfer *t = ITEM(node, kf_transfer, of_peer);
            if (KIND(t->mode) == kind && !t->queue) queue_send(t, c);
        }
    }
    unlock_mailbox(m);
    errno = error ? error : ENOMEM;
    return c;
}

/* Stops using the link. What it held for writing is freed with the channel. */
void end_channel(kf_channel *c) {
    if (c->state.has_ended) return;
    c->state.has_ended = 1;
    list *nodes[] = {&c->of_peer, &c->in_channels, &c->in_ready, &c->in_held, &c->in_unflushed,
                     &c->in_gathering};
    for (int i = 0; i < 6; i++) list_remove(nodes[i]);
    table_remove(&c->mailbox->channels_by_number, &c->by_number);
    if (c->peer->sending[c->kind] == c) c->peer->sending[c->kind] = NULL;
    unqueue_all_sends(c);
    drop_unfinished(c);
    notice_peer(c->peer);
}

void release_channel(kf_channel *c) {
    if (--c->references) return;
    release_peer(c->peer);
    free(c);
}

kf_channel_state kf_channel_look(kf_channel *c) {
    if (!lock_mailbox(c->mailbox)) return (kf_channel_state){0};
    kf_channel_state state = c->state;
    unlock_mailbox(c->mailbox);
    return state;
}

void kf_channel_wake(kf_channel *c) {
    if (!lock_mailbox(c->mailbox)) return;
    c->watcher.events = 0; /* the socket may be a new one */
    if (!c->in_held.next) make_ready(c);
    unlock_mailbox(c->mailbox);
}

void kf_channel_drain(kf_channel *c) {
    if (!lock_mailbox(c->mailbox)) return;
    /* Bounded, since the peer may be alive, and sending. */
    uint64_t before = c->state.has_ended ? 0 : c->link->received;
    while (read_step(c) && c->link->received - before < 16 * c->credit_granted) {
    }
    unlock_mailbox(c->mailbox);
}

void kf_channel_leave(kf_channel *c) {
    if (!lock_mailbox(c->mailbox)) return;
    c->is_leaving = 1;
    list_remove(&c->in_held);
    make_ready(c);
    unlock_mailbox(c->mailbox);
}

void kf_channel_close(kf_channel *c) {
    kf_mailbox *m = c->mailbox;
    if (!lock_mailbox(m)) return;
    end_channel(c);
    free(c->input.data), free(c->head.data), free(c->signals.data);
    release_channel(c);
    unlock_mailbox(m);
}
