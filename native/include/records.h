/* The record layer of a resumable link: one end's state, free of I/O and of locks.
 *
 * A byte stream travels each way as records: a `header` (src/net/records.c), then the payload.
 *   offset        of the payload in the stream
 *   acknowledged  how much of the other stream has been consumed
 *   length        of the payload. An empty record only acknowledges, or ends the stream
 *   flags         1 if this empty record ends the stream, else 0
 *   payload_crc   CRC32C of the payload, or 0 without checksums, as under TLS
 *   header_crc    CRC32C of the fields above
 *
 * The rules:
 *   - Sent bytes stay in a resend ring until the peer has consumed them.
 *   - At most a window of bytes is unacknowledged. So the receiver has room for all that is on its
 *     way, and can always read on to an acknowledgement.
 *   - A sender may widen its window, up to KF_MOST_WIDENING times, without telling the receiver.
 *   - No byte is offered before its whole record has been checked.
 *   - A record that fails a checksum or a rule breaks the connection. */
#pragma once
#include <stdint.h>

#define KF_RECORD_HEADER_BYTES 32
#define KF_MOST_WIDENING 32

typedef struct kf_records kf_records;

typedef struct {
    const char *data;
    uint64_t size;
} kf_piece;

/* Offsets count the stream's bytes from its start, without headers. */
typedef struct {
    uint64_t appended;  /* taken from our user */
    uint64_t delivered; /* of those, known to have reached the peer intact */
    uint64_t received;  /* from the peer, and checked */
    uint64_t consumed;  /* of those, given to our user */
    uint64_t room;      /* how many more may be appended */
    uint64_t memory;    /* bytes of buffers */
    int has_output, peer_has_ended;
    int is_ring_full; /* without an acknowledgement, the next record waits or enlarges the ring */
    int awaits_acknowledgement; /* the peer will send one, even if it has nothing else to say */
} kf_records_state;

/* Both ends pass the same powers of two. NULL if memory is short. */
kf_records *kf_records_new(uint64_t window, uint32_t longest_record, int has_checksums);
void kf_records_free(kf_records *records);
kf_records_state kf_records_look(const kf_records *records);
/* Never narrows it. Buffers still grow only with what is on its way. */
void kf_records_widen(kf_records *records, uint64_t window);
/* Gives back the memory that a wide window has taken, as far as it is unused. */
void kf_records_shrink(kf_records *records);

/* Copies up to one record's worth into the ring. Returns the bytes taken, or -ENOMEM. That is 0
 * while there is output or no room. */
int64_t kf_records_append(kf_records *records, const void *data, uint64_t size);
/* Tells the peer, after all that was appended, that this end will send and consume no more. */
void kf_records_end(kf_records *records);
/* Gives the rest of the current record in two pieces, and returns their size. */
uint64_t kf_records_output(kf_records *records, kf_piece *pieces);
void kf_records_written(kf_records *records, uint64_t size);

/* Where the next bytes from the wire go, and how many may. NULL if memory is short. */
char *kf_records_space(kf_records *records, uint64_t *size);
/* Returns 0, or -EBADMSG for a bad record. After that only a restart makes sense. */
int kf_records_filled(kf_records *records, uint64_t size);
/* The checked bytes that have not been consumed. They stay put until `space` or `shrink`. */
kf_piece kf_records_peek(const kf_records *records);
void kf_records_consume(kf_records *records, uint64_t size);

/* Begins again on a new connection, from what the peer has received. Returns 0, or -EPROTO if
 * that offset is impossible. */
int kf_records_restart(kf_records *records, uint64_t peer_received);

/* CRC32C, by the processor's instruction unless `portable`. */
uint32_t kf_crc32c(const void *data, uint64_t size, int portable);
/* Goes on from the CRC32C `before`. Copies too, past the cache, unless `target` is NULL. */
uint32_t kf_crc32c_onward(uint32_t before, void *target, const void *source, uint64_t size);
