/* Has the kernel gather a burst of small sends from the loop into few packets.
 *
 * A task that sends them in a row would otherwise spend most of its time on their packets. What is
 * gathered goes at the loop's next turn. The task may block the loop before that, so a thread,
 * which starts at the first burst, sends it if it has waited too long.
 *
 * The kernel holds the bytes, and we do not, so that a send which has returned outlives a kill. */
#include "messages/state.h"

/* So many sends with gaps this short are a burst. */
#define BURST 8
#define BURST_GAP_NS 50000
#define LONGEST_GATHERING_NS 1000000

void push_gathered(kf_channel *c) {
    if (c->in_gathering.next) link_push(c->link);
    list_remove(&c->in_gathering);
}

static void *push_until_closed(void *mailbox) {
    kf_mailbox *m = mailbox;
    pthread_setname_np(pthread_self(), "kungfu-messages");
    ask_for_short_time_slices();
    for (lock_mailbox(m); !m->is_closed;) {
        if (list_is_empty(&m->gathering)) {
            pthread_cond_wait(&m->changed, &m->lock);
            continue;
        }
        pthread_mutex_unlock(&m->lock);
        sleep_ns(LONGEST_GATHERING_NS);
        lock_mailbox(m);
        EACH(node, &m->gathering) push_gathered(ITEM(node, kf_channel, in_gathering));
    }
    pthread_mutex_unlock(&m->lock);
    return NULL;
}

/* Writes a small send that has just been queued on a resumable link. */
void flush_gathering(kf_channel *c) {
    kf_mailbox *m = c->mailbox;
    uint64_t now = now_ns();
    c->burst = now - c->last_send_ns < BURST_GAP_NS ? c->burst + 1 : 0;
    c->last_send_ns = now;
    if (c->burst < BURST) return;
    if (!m->has_started) m->has_started = !start_thread(&m->thread, push_until_closed, m);
    if (!m->has_started) return;
    if (list_is_empty(&m->gathering)) pthread_cond_signal(&m->changed);
    list_add(&m->gathering, &c->in_gathering);
    make_ready(c);
    c->link->expects_more = 1;
    write_step(c);
    c->link->expects_more = 0;
}
