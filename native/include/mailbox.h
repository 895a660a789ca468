/* A router's messages: their framing, their matching, and the moving of their bytes.
 *
 * The router dials, and lends each connection to the mailbox as a channel. A transfer is one send,
 * receive or ping (src/messages/transfer.h). Any thread may call any function. In a forked child
 * they do nothing. */
#pragma once
#include <stdint.h>
#include "link.h"

/* Above this, the round trip of an offer costs little beside the copying. */
#define KF_LARGEST_EAGER 262144
#define KF_LARGEST_CONTROL 1048576
#define KF_LONGEST_KEY 1024
#define KF_LONGEST_NOTE 65536
/* On a long link the receiver raises this to the link's window, and the largest message that goes
 * without an offer grows in proportion. */
#define KF_CREDIT_WINDOW 4194304

typedef struct kf_mailbox kf_mailbox;
typedef struct kf_peer kf_peer;
typedef struct kf_channel kf_channel;

/* Kinds of channel. The last carries no messages, and only tells of its peer's end. */
enum { KF_CONTROL, KF_COLLECTIVE, KF_PEER_TO_PEER, KF_WATCH };

/* A transfer's mode is its kind, plus one verb, plus options. */
enum {
    KF_SENDS = 4,
    KF_RECEIVES = 8,
    KF_PINGS = 16,
    KF_PROBES = 32,          /* ends at once, with the message that a receive would get, if any */
    KF_UNATTENDED = 64,     /* nobody is about to wait for it, so it must move in the background */
    KF_HELD = 128,          /* it, and later sends of its key, wait for its release */
    KF_COPIES = 256,        /* a send that cannot end at once goes on from a copy */
    KF_IN_ORDER = 512,      /* later messages of its key wait until its own has arrived */
    KF_UNTIL_TAKEN = 1024,  /* and then until it is taken */
    KF_ASKS_BUFFER = 2048,  /* having none, it stops at KF_NEEDS_BUFFER for a large message */
    KF_DISPOSABLE = 4096,   /* its message is never left for another receive */
};

/* A transfer's state. From KF_TRANSFERRED on, it has ended. */
enum {
    KF_WAITING,
    KF_NEEDS_BUFFER,
    KF_TRANSFERRED,
    KF_WRONG_NOTE, /* after these two, the message stays */
    KF_TOO_LARGE,
    KF_NO_MEMORY,
    KF_NO_MESSAGE,
    KF_PEER_GONE,
    KF_REFUSED,
    KF_CLOSED,
    KF_RETRACTED,
};

/* A leaving peer takes no new sends. A gone one leaves only what has arrived. */
enum { KF_PRESENT, KF_LEAVING, KF_GONE };

/* What the router must look at: a peer's channels and dials, or an unclaimed control message. */
typedef struct {
    uint64_t peer;   /* its number */
    int wanted;      /* a bit for each kind of channel to dial */
    int key_size;    /* of the message, or -1 */
    char key[KF_LONGEST_KEY];
} kf_notice;

typedef struct {
    int has_transfers;
    /* Of its messages that have not been taken, and of those that no receive has claimed. */
    uint64_t held_bytes, unclaimed_bytes;
} kf_peer_load;

typedef struct {
    int has_ended, heard_goodbye, said_goodbye;
    int read_error, write_error; /* errnos */
    const char *violation;       /* the rule that the peer broke, or NULL */
} kf_channel_state;

/* Call it on the router's loop. Returns NULL and sets errno if it fails. With `has_thread`, a
 * thread moves what nobody waits for. Otherwise the loop does, whenever it collects. */
kf_mailbox *kf_mailbox_new(int has_thread);
/* Readable when the loop has something to collect. */
int kf_mailbox_descriptor(kf_mailbox *mailbox);
/* Returns 0 if there is none. */
int kf_mailbox_take_notice(kf_mailbox *mailbox, kf_notice *notice);
/* Gives notice again of the unclaimed control messages of this key. */
void kf_mailbox_repeat_notices(kf_mailbox *mailbox, const char *key, uint32_t key_size);
/* Ends with KF_CLOSED all transfers, later ones too, but for the sends that have a channel. */
void kf_mailbox_begin_closing(kf_mailbox *mailbox);
/* Ends those as well, and lets go of every link, message, thread and descriptor. */
void kf_mailbox_close(kf_mailbox *mailbox);

/* The peer that stands for any. Release it after closing: the mailbox goes with its last peer. */
kf_peer *kf_mailbox_any_peer(kf_mailbox *mailbox);
/* `number` is how notices and arrivals name it, and is not 0. */
kf_peer *kf_peer_new(kf_mailbox *mailbox, uint64_t number);
void kf_peer_release(kf_peer *peer);
void kf_peer_set_state(kf_peer *peer, int state);
kf_peer_load kf_peer_look(kf_peer *peer);
/* Drops a gone peer's unclaimed messages of one key, and returns how many. `dropped` gets the key,
 * and the kind as `wanted`. The router has notice whenever a gone peer holds less. */
uint64_t kf_peer_drop_messages(kf_peer *peer, kf_notice *dropped);
/* Ends with KF_REFUSED the transfers that wait for a dial of this kind. */
void kf_peer_refuse(kf_peer *peer, int kind);
/* Gives `real` the transfers of `alias`, which has no channel, and all later ones. */
void kf_peer_merge(kf_peer *alias, kf_peer *real);

/* Uses `link` until the channel or the mailbox is closed. On failure, NULL and errno. */
kf_channel *kf_channel_open(kf_peer *peer, int kind, kf_link *link);
kf_channel_state kf_channel_look(kf_channel *channel);
/* The link may be able to move, though its socket has had no event. */
void kf_channel_wake(kf_channel *channel);
/* Reads all that has arrived. */
void kf_channel_drain(kf_channel *channel);
/* Says goodbye after what can go without a further answer from the peer. */
void kf_channel_leave(kf_channel *channel);
/* Frees it. Its sends wait until their peer is gone. */
void kf_channel_close(kf_channel *channel);
