/* What a driver does when nothing can move: spin for a moment, then sleep until something can.
 *
 * It sleeps in poll rather than on a futex, because it may need the board and sockets at once. */
#include <errno.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "engine/state.h"

/* Waking from sleep costs tens of microseconds, which is little beside a wait this long. A caller
 * yields meanwhile only if it shares its core with a rank: any other busy process that it yields
 * to keeps the core for a whole time slice. */
#define SPIN_NS 500000
/* Most waits are over before it is worth seeing where the awaited rank runs. */
#define BLIND_BOARD_NS 3000
#define BLIND_LANE_NS 15000
/* The worker shares its core with its rank's Python thread, so it spins less and never yields. */
#define BACKGROUND_SPIN_NS 50000
/* The least that the kernel allows. */
#define WORKER_SLICE_NS 100000
/* CUDA events have no descriptor to sleep on. */
#define DEVICE_POLL_NS 100000

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

void signal_eventfd(int fd) {
    uint64_t one = 1;
    ssize_t ignored = write(fd, &one, sizeof one); /* fails only when already signalled */
    (void)ignored;
}

void call_for_attention(kf_engine *e) {
    atomic_store(&e->attention, 1);
    if (atomic_load(&e->sleeping)) signal_eventfd(e->setup.doorbell);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Returns the number of descriptors to poll, or 0 if there is no need to sleep after all. */
static nfds_t prepare_to_sleep(kf_engine *e) {
    if (atomic_load(&e->attention)) return 0;
    if (e->wants.member && !board_announce_wait(e, e->wants.member)) return 0;
    nfds_t count = 0;
    e->polls[count++] = (struct pollfd){.fd = e->setup.doorbell, .events = POLLIN};
    for (int i = 0; i < e->wants.lane_count; i++) {
        lane *l = &e->lanes[e->wants.lanes[i]];
        if (l->failed) continue;
        kf_link *link = l->link;
        int events = kf_link_prepare_wait(link, !!(l->wanted & POLLIN), !!(l->wanted & POLLOUT));
        if (!events) return 0;
        e->polls[count++] = (struct pollfd){.fd = link->fd, .events = (short)events};
    }
    return count;
}

static int sleep_for(kf_engine *e, uint64_t nanoseconds) {
    int interrupted = 0;
    atomic_store(&e->sleeping, 1);
    nfds_t count = prepare_to_sleep(e);
    if (count) {
        struct timespec span = timespec_of(nanoseconds);
        interrupted = ppoll(e->polls, count, &span, NULL) < 0 && errno == EINTR;
        if (e->polls[0].revents) {
            uint64_t rings;
            ssize_t ignored = read(e->setup.doorbell, &rings, sizeof rings);
            (void)ignored;
        }
    }
    atomic_store(&e->sleeping, 0);
    if (e->wants.member) board_announce_wait(e, 0);
    return !interrupted;
}

/* From Linux 6.12, a thread with shorter slices runs as soon as it wakes, rather than after a busy
 * Python thread's slice. Its share of the core stays the same. Older kernels ignore this. */
void ask_for_short_time_slices(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes;
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) ||
        attributes.policy != SCHED_OTHER)
        return;
    attributes.runtime = WORKER_SLICE_NS;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

/* Other processes can push two ranks onto one core, even where there are cores enough. */
static int holds_up_a_peer(kf_engine *e, uint64_t blocked) {
    if (blocked < (e->wants.lane_count ? BLIND_LANE_NS : BLIND_BOARD_NS)) return 0;
    int own = sched_getcpu();
    for (int member = 0; e->setup.board && member < e->setup.member_count; member++)
        if (member != e->setup.member && board_core(e, member) == own) return 1;
    if (!e->wants.lane_count) return 0;
    /* Within a machine, a packet is received on its sender's core. */
    kf_link *link = e->lanes[e->wants.lanes[0]].link;
    int core;
    socklen_t size = sizeof core;
    return link && !getsockopt(link->fd, SOL_SOCKET, SO_INCOMING_CPU, &core, &size) && core == own;
}

/* Returns 0 on a signal. */
int wait_for_wants(kf_engine *e, uint64_t now, uint64_t deadline, int in_background) {
    if (!e->blocked_since) e->blocked_since = now;
    uint64_t blocked = now - e->blocked_since;
    int crowded = e->setup.oversubscribed || holds_up_a_peer(e, blocked);
    if (in_background ? !crowded && blocked < BACKGROUND_SPIN_NS : blocked < SPIN_NS) {
        if (crowded) sched_yield();
        else relax();
        return 1;
    }
    uint64_t longest = smaller(deadline - now, 3600000000000u);
    /* A long kernel may stand before our copies, so look less often the longer it takes. */
    if (e->wants.device) longest = smaller(DEVICE_POLL_NS + blocked / 16, 20 * DEVICE_POLL_NS);
    return sleep_for(e, longest);
}
