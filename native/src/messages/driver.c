/* Decides who moves each channel's bytes.
 *
 * A caller that waits *holds* its peer's channels, and moves them itself, so a message that it
 * waits for wakes no thread. It goes on holding them after its call, since it will probably be
 * back. All other channels are *watched* in an epoll set, which the background serves: the
 * mailbox's thread, or else the router's loop. The background gets a held channel back when an
 * urgent transfer needs it, when its caller sleeps, or when nobody has read it for a tick.
 * Watching costs the sender a system call, and wakes a thread here. */
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "messages/state.h"

#define TICK_NS 4000000
/* Most waits are over before it is worth seeing where the peer runs. */
#define CORE_CHECK_NS 15000
/* After this much, other channels and the rest of the loop get their turn. */
#define STEPS_PER_TURN 1024
#define BYTES_PER_TURN (4 << 20)
/* A receive from any peer that would have to poll more channels leaves them to the background. */
#define MOST_POLLED_CHANNELS 32

static int is_contended(kf_mailbox *m) {
    return atomic_load_explicit(&m->contenders, memory_order_relaxed) > 0;
}

/* A mutex is not fair, so a thread that keeps it waits until another has had it. */
static void admit_others(kf_mailbox *m) {
    if (!is_contended(m)) return;
    uint64_t before = atomic_load(&m->admissions);
    pthread_mutex_unlock(&m->lock);
    while (is_contended(m) && atomic_load(&m->admissions) == before) sched_yield();
    lock_mailbox(m);
}

void make_ready(kf_channel *c) {
    kf_mailbox *m = c->mailbox;
    if (c->state.has_ended) return;
    list_add(&m->ready, &c->in_ready);
    if (!m->has_rung) m->has_rung = 1, signal_eventfd(m->doorbell);
}

/* Has the background woken when the channel can move. All that could be written has been. */
static void watch(kf_channel *c) {
    if (c->state.has_ended || c->in_ready.next) return;
    int has_failed = c->state.write_error && c->state.write_error != EPIPE &&
                     c->state.write_error != ECONNRESET;
    int result = has_buffered_frame(c) ? 0 : link_watch(c->link, c->is_full, &c->watcher);
    if (result < 0) c->state.read_error = -result;
    /* After ENOBUFS or EFAULT the socket lives on, and neither end would ever read its end. */
    if (result < 0 || (result && has_failed)) end_channel(c);
    else if (!result) make_ready(c);
}

/* Returns whether there may be more to do. */
static int take_turn(kf_channel *c) {
    uint64_t before = c->link->sent + c->link->received;
    push_gathered(c);
    for (int step = 0; step < STEPS_PER_TURN; step++) {
        int has_read = read_step(c);
        /* After one small message, the poller knows whether another read is worth making. */
        if (!step && c->was_short && !c->link->incoming && !c->arriving)
            has_read = has_buffered_frame(c);
        if (!write_step(c) && !has_read) return 0;
        if (c->link->sent + c->link->received - before > BYTES_PER_TURN) break;
        if (is_contended(c->mailbox)) break;
    }
    return 1;
}

/* Writes what is queued. A long payload is left to the next turn. */
static void flush(kf_channel *c, int must_watch) {
    uint64_t before = c->link->sent;
    int has_more;
    while ((has_more = write_step(c)) && c->link->sent - before < 2 * KF_LARGEST_EAGER) {
    }
    list_remove(&c->in_unflushed);
    if (c->in_held.next) return;
    /* A resumable link may have taken in our input, on its way to an acknowledgement. */
    if (has_more) make_ready(c);
    else if (must_watch || c->is_full || c->link->resumable || c->state.write_error) watch(c);
}

void flush_channels(kf_mailbox *m) {
    while (!list_is_empty(&m->unflushed))
        flush(ITEM(m->unflushed.next, kf_channel, in_unflushed), 0);
}

static void hold(kf_channel *c) {
    kf_mailbox *m = c->mailbox;
    if (c->in_held.next || c->state.has_ended) return;
    list_add(&m->held, &c->in_held);
    list_remove(&c->in_ready);
    link_unwatch(c->link, &c->watcher);
    if (m->is_ticking) return;
    m->is_ticking = 1;
    timerfd_settime(m->timer, 0, &(struct itimerspec){.it_value = timespec_of(TICK_NS)}, NULL);
}

static void hand_over(kf_channel *c) {
    if (!c->in_held.next) return;
    list_remove(&c->in_held);
    flush(c, 1);
}

/* The channels on which `t` may move. */
#define EACH_CHANNEL(c, t)                                                                   \
    EACH(node, (t)->peer->number ? &(t)->peer->channels : &(t)->mailbox->channels)            \
    for (kf_channel *c = (t)->peer->number ? ITEM(node, kf_channel, of_peer)                  \
                                           : ITEM(node, kf_channel, in_channels);             \
         c && c->kind == KIND((t)->mode); c = NULL)

static int may_drive(const kf_transfer *t) {
    const kf_mailbox *m = t->mailbox;
    return m->has_thread &&
           (t->peer->number || m->channels_by_number.count <= MOST_POLLED_CHANNELS);
}

static int is_needed_in_background(const kf_channel *c) {
    return c->peer->urgent || c->mailbox->any->urgent || c->kind == KF_CONTROL;
}

void hold_channels(kf_transfer *t) {
    if (may_drive(t)) EACH_CHANNEL(c, t) if (!is_needed_in_background(c)) hold(c);
}

void hand_over_channels(kf_transfer *t) {
    if (!list_is_empty(&t->mailbox->held))
        EACH_CHANNEL(c, t) if (is_needed_in_background(c)) hand_over(c);
}

/* Makes one step each way. Returns whether anything moved. A caller that only looks does not hold
 * the channels, since it may not be back for long. */
int drive_channels(kf_transfer *t, int is_look) {
    int has_moved = 0;
    if (may_drive(t)) EACH_CHANNEL(c, t) {
        if (!is_look) hold(c), c->was_read = 1;
        int has_stepped = read_step(c);
        if (transfer_state(t) == KF_WAITING) has_stepped |= write_step(c);
        if (has_stepped && !c->in_held.next) make_ready(c);
        has_moved |= has_stepped;
    }
    return has_moved;
}

static int shares_core_with_peer(kf_transfer *t) {
    int core = sched_getcpu();
    EACH_CHANNEL(c, t) if (link_shares_core(c->link, core)) return 1;
    return 0;
}

/* A sleeper leaves its channels to the background. It then needs no descriptor of its own, and
 * polls none that the router may close. The second wake-up is little beside the spin before it. */
static void sleep_until(kf_transfer *t, uint64_t deadline) {
    struct timespec until = timespec_of(deadline);
    set_urgent(t, 1);
    hand_over_channels(t);
    t->sleepers++;
    if (transfer_state(t) == KF_WAITING)
        pthread_cond_timedwait(&t->mailbox->changed, &t->mailbox->lock, &until);
    t->sleepers--;
}

int transfer_wait(kf_transfer *t, uint64_t nanoseconds, int yields) {
    kf_mailbox *m = t->mailbox;
    if (transfer_state(t) != KF_WAITING || !lock_mailbox(m)) return transfer_state(t);
    uint64_t deadline = 0, blocked_since = 0;
    /* The background is at work on an urgent one, and a mere look would only get in its way. */
    int looks_only = !nanoseconds && t->is_urgent;
    for (unsigned turn = 1; !looks_only && transfer_state(t) == KF_WAITING; turn++) {
        int has_moved = drive_channels(t, !nanoseconds);
        if (transfer_state(t) != KF_WAITING) break;
        flush_channels(m);
        admit_others(m);
        if (has_moved) blocked_since = 0;
        /* Reading the clock takes as long as a turn, and most small messages never need to. */
        if (turn % 16 && (has_moved || (nanoseconds && !yields))) continue;
        uint64_t now = now_ns();
        if (!deadline) deadline = now + nanoseconds;
        if (now >= deadline || transfer_state(t) != KF_WAITING) break;
        if (has_moved) continue;
        if (!blocked_since) blocked_since = now;
        uint64_t blocked = now - blocked_since;
        int is_dialling = t->peer->number && !t->peer->has_had_channel[KIND(t->mode)];
        if (blocked > SPIN_NS || !may_drive(t) || is_dialling) {
            sleep_until(t, deadline);
            blocked_since = 0;
        } else if (yields || (blocked > CORE_CHECK_NS && shares_core_with_peer(t))) {
            yields = 1;
            pthread_mutex_unlock(&m->lock);
            sched_yield();
            lock_mailbox(m);
        } else {
            pause_processor();
        }
    }
    hand_over_channels(t);
    unlock_mailbox(m);
    return transfer_state(t);
}

/* The background */

static void tick(kf_mailbox *m) {
    EACH(node, &m->held) {
        kf_channel *c = ITEM(node, kf_channel, in_held);
        if (!c->was_read) list_remove(node), list_add(&m->ready, &c->in_ready);
        c->was_read = 0;
    }
    /* Setting the timer also clears it. */
    m->is_ticking = !list_is_empty(&m->held);
    struct itimerspec next = {.it_value = timespec_of(m->is_ticking ? TICK_NS : 0)};
    timerfd_settime(m->timer, 0, &next, NULL);
}

static void note_event(kf_mailbox *m, uint64_t token) {
    if (token == TIMER_TOKEN) return tick(m);
    if (token == DOORBELL_TOKEN) {
        m->has_rung = 0;
        eventfd_read(m->doorbell, &(eventfd_t){0});
        return;
    }
    table_node *node = table_find(&m->channels_by_number, token, NULL);
    kf_channel *c = node ? ITEM(node, kf_channel, by_number) : NULL;
    if (!c) return;
    c->watcher.events = 0;
    if (!c->in_held.next && !c->state.has_ended) list_add(&m->ready, &c->in_ready);
}

/* Gives each channel that can move one turn. Returns 0 once the mailbox is closed. */
static int serve(kf_mailbox *m, int milliseconds) {
    struct epoll_event events[64];
    int count = epoll_wait(m->poller, events, 64, milliseconds);
    if (!lock_mailbox(m)) return 0;
    int is_open = !m->is_closed;
    if (!m->has_thread) m->is_notified = 1; /* the loop is about to collect */
    for (int i = 0; is_open && i < count; i++) note_event(m, events[i].data.u64);
    uint64_t turns = 0;
    EACH(node, &m->ready) turns++;
    for (kf_channel *c; turns-- && (c = FIRST(&m->ready, kf_channel, in_ready));) {
        list_remove(&c->in_ready);
        if (take_turn(c)) make_ready(c);
        else watch(c);
        flush_channels(m);
        admit_others(m);
    }
    unlock_mailbox(m);
    return is_open;
}

void mailbox_turn(kf_mailbox *m) {
    if (!m->has_thread && !is_inherited(m)) serve(m, 0);
}

void *serve_until_closed(void *mailbox) {
    pthread_setname_np(pthread_self(), "kungfu-messages");
    ask_for_short_time_slices();
    while (serve(mailbox, -1)) {
    }
    return NULL;
}
