/* What a link's user needs in order to wait for it. */
#pragma once
#include <errno.h>
#include <sys/epoll.h>

#include "link.h"

/* A link's place in an epoll set. Each event comes once, and its user then zeroes `events`. */
typedef struct {
    int poller, events;
    uint64_t token;
} link_watcher;

/* Like kf_link_prepare_wait for receiving, but also asks for the event. Returns 1 if it is right
 * to sleep, 0 to try again now, or -errno. */
int link_watch(kf_link *link, int to_send, link_watcher *watcher);
/* Spares the peer and the watcher a wake-up that is no longer needed. One may still come. */
void link_unwatch(kf_link *link, link_watcher *watcher);

/* Has the kernel send what it has held back. */
void link_push(kf_link *link);
/* The socket, or -1 while a resumable link's connection is broken. */
int link_descriptor(kf_link *link);
/* Whether the peer last sent from this core. */
int link_shares_core(kf_link *link, int core);

static inline int set_watched_events(link_watcher *watcher, int fd, int events) {
    if (fd < 0 || events == watcher->events) return 1;
    struct epoll_event event = {(uint32_t)events | EPOLLONESHOT, {.u64 = watcher->token}};
    watcher->events = events;
    if (!epoll_ctl(watcher->poller, EPOLL_CTL_MOD, fd, &event)) return 1;
    return errno == ENOENT && !epoll_ctl(watcher->poller, EPOLL_CTL_ADD, fd, &event) ? 1 : -errno;
}
