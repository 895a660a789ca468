/* Makes a blocked driver wait: it spins for a moment, then sleeps until something can move.
 *
 * It sleeps in poll rather than on a futex, because it may need the board and sockets at once. */
#include <sched.h>
#include <sys/eventfd.h>

#include "engine/state.h"

/* Most waits are over before it is worth seeing where the awaited rank runs. */
#define BOARD_CORE_CHECK_NS 3000
#define LANE_CORE_CHECK_NS 15000
/* The worker shares its core with its rank's Python thread, so it spins less and never yields. */
#define WORKER_SPIN_NS 50000
/* CUDA events have no descriptor to sleep on. */
#define DEVICE_POLL_NS 100000

/* Returns the number of descriptors to poll, or 0 if there is no need to sleep after all. */
static int prepare_to_sleep(kf_engine *e) {
    driver_state *d = &e->driver;
    if (atomic_load(&e->control.must_wake)) return 0;
    if (d->board.awaited && !board_announce_wait(&d->board, d->board.awaited)) return 0;
    d->polls[0] = (struct pollfd){.fd = e->setup.doorbell, .events = POLLIN};
    int lane_count = lanes_prepare_wait(&d->lanes, d->polls + 1);
    return lane_count < 0 ? 0 : 1 + lane_count;
}

static int sleep_for(kf_engine *e, uint64_t nanoseconds) {
    driver_state *d = &e->driver;
    int interrupted = 0;
    atomic_store(&e->control.is_sleeping, 1);
    int count = prepare_to_sleep(e);
    if (count) {
        struct timespec span = timespec_of(nanoseconds);
        interrupted = ppoll(d->polls, (nfds_t)count, &span, NULL) < 0 && errno == EINTR;
        if (d->polls[0].revents) eventfd_read(e->setup.doorbell, &(eventfd_t){0});
    }
    atomic_store(&e->control.is_sleeping, 0);
    if (d->board.awaited) board_announce_wait(&d->board, NO_MEMBER);
    return !interrupted;
}

/* Other processes can push two ranks onto one core, even where there are cores enough. */
static int shares_core_with_peer(const driver_state *d, uint64_t blocked) {
    if (blocked < (d->lanes.awaited_count ? LANE_CORE_CHECK_NS : BOARD_CORE_CHECK_NS)) return 0;
    int core = sched_getcpu();
    return board_shares_core(&d->board, core) || lanes_share_core(&d->lanes, core);
}

/* Spins once, or sleeps. Returns 0 on a signal. */
int wait_until_unblocked(kf_engine *e, uint64_t now, uint64_t deadline, int is_worker) {
    driver_state *d = &e->driver;
    if (!d->blocked_since) d->blocked_since = now;
    uint64_t blocked = now - d->blocked_since;
    int shares_core = e->setup.oversubscribed || shares_core_with_peer(d, blocked);
    if (blocked < SPIN_NS && (!is_worker || (!shares_core && blocked < WORKER_SPIN_NS))) {
        if (shares_core) sched_yield();
        else pause_processor();
        return 1;
    }
    uint64_t longest = smaller(deadline - now, 3600000000000u);
    /* A long kernel may stand before our copies, so look less often the longer it takes. */
    if (d->awaits_device) longest = smaller(DEVICE_POLL_NS + blocked / 16, 20 * DEVICE_POLL_NS);
    return sleep_for(e, longest);
}
