/* The user's side of a resumable link. link.c sends its calls here. */
#pragma once
#include "net/link_waiting.h"

int64_t resumable_send(kf_link *link, const void *data, uint64_t size);
int64_t resumable_receive(kf_link *link, void *data, uint64_t size);
int resumable_prepare_wait(kf_link *link, int to_receive, int to_send);
/* Under the link's lock, since the router may close the socket, whose number is then reused. */
int resumable_watch(kf_link *link, int is_wanted, int to_send, link_watcher *watcher);
/* The socket, or -1 while the connection is broken. */
int resumable_descriptor(kf_link *link);

/* Whether the process could now exit without losing what it has sent. An acknowledgement that meets
 * a closed socket resets the connection, and the kernel then drops its unsent output. After a 0,
 * wait as if to send. The cheap first one says whether the second is worth asking. */
int resumable_may_be_unsettled(const kf_link *link);
int resumable_settle(kf_link *link);

/* Receives with no copy. A positive result is the number of checked bytes at `*data`, and leaves
 * the link locked until resumable_consume, which may take any number of them. */
int64_t resumable_peek(kf_link *link, const char **data);
void resumable_consume(kf_link *link, uint64_t size);
