#include "records.h"

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "common/common.h"
#include "kernels/copy.h"
#include "kernels/crc32c.h"

/* Buffers start this small, and grow with the traffic. */
#define SMALLEST_BUFFER 8192
#define END 1
/* So many consumed bytes are owed an acknowledgement of their own. */
#define OWED(records) ((records)->window / 4)

/* Little-endian, like every processor that we run on. It has its own checksum, because a damaged
 * length would have the receiver wait for bytes that never come. */
typedef struct {
    uint64_t offset, acknowledged;
    uint32_t length, flags, payload_crc, header_crc;
} header;

_Static_assert(sizeof(header) == KF_RECORD_HEADER_BYTES, "the header has no padding");

typedef struct {
    char *ring;
    uint64_t window;
    uint64_t capacity, origin; /* the offset that lies at the ring's start */
    /* In ascending order. The ring holds the bytes from the first to the last. */
    uint64_t acknowledged, delivered, framed, appended;
    header current;     /* of the record that is being written */
    uint64_t unwritten; /* bytes of that record */
    int is_ending, has_framed_end;
} sender;

typedef struct {
    /* From `start`: the checked bytes, then those of the current record's payload. */
    char *buffer;
    uint64_t capacity, start;
    uint64_t consumed, received;
    uint64_t reported; /* the last acknowledgement that was sent */
    header current;
    uint64_t header_bytes, payload_bytes; /* that have arrived of the current record */
    int has_ended;
} receiver;

struct kf_records {
    uint64_t window, longest; /* the window that both ends began with */
    int has_checksums;
    sender out;
    receiver in;
};

kf_records *kf_records_new(uint64_t window, uint32_t longest_record, int has_checksums) {
    kf_records *r = malloc(sizeof *r);
    if (r) *r = (kf_records){window, longest_record, has_checksums, {.window = window}, {0}};
    return r;
}

void kf_records_free(kf_records *r) {
    free(r->out.ring);
    free(r->in.buffer);
    free(r);
}

static uint32_t crc_of_header(const header *h) {
    return kf_crc32c(h, offsetof(header, header_crc), 0);
}

/* Sending */

/* Every record acknowledges. An empty one goes only when the peer may be running out of room. */
static int has_output(const kf_records *r) {
    const sender *out = &r->out;
    if (out->unwritten || out->has_framed_end) return out->unwritten > 0;
    return out->framed < out->appended || out->is_ending ||
           r->in.consumed - r->in.reported >= OWED(r);
}

static uint64_t room(const kf_records *r) {
    return r->out.is_ending ? 0 : r->out.window - (r->out.appended - r->out.acknowledged);
}

static uint64_t place_in_ring(const sender *out, uint64_t offset) {
    return (offset - out->origin) & (out->capacity - 1);
}

static char *in_ring(const sender *out, uint64_t offset) {
    return out->ring + place_in_ring(out, offset);
}

/* How much of `size` fits in a record at `offset`. A record never wraps round the ring. */
static uint64_t record_length(const kf_records *r, uint64_t offset, uint64_t size) {
    uint64_t to_end = r->out.capacity - place_in_ring(&r->out, offset);
    return smaller(size, smaller(r->longest, to_end));
}

static int resize_ring(kf_records *r, uint64_t needed) {
    sender *out = &r->out, resized = *out;
    resized.origin = out->acknowledged;
    for (resized.capacity = smaller(SMALLEST_BUFFER, r->window / 4); resized.capacity < needed;)
        resized.capacity *= 2;
    if (posix_memalign((void **)&resized.ring, 64, resized.capacity)) return 0;
    for (uint64_t at = out->acknowledged, length; at < out->appended; at += length) {
        length = record_length(r, at, out->appended - at);
        memcpy(in_ring(&resized, at), in_ring(out, at), length);
    }
    free(out->ring);
    *out = resized;
    return 1;
}

static void frame(kf_records *r, uint64_t length, uint32_t crc) {
    sender *out = &r->out;
    out->has_framed_end = out->is_ending && !length;
    out->current = (header){out->framed, r->in.reported = r->in.consumed, (uint32_t)length,
                            out->has_framed_end ? END : 0, crc, 0};
    out->current.header_crc = crc_of_header(&out->current);
    out->framed += length;
    out->unwritten = sizeof(header) + length;
}

/* It copies, because the engine reuses its scratch at once. Leaving the copy out made an all-reduce
 * no faster. */
int64_t kf_records_append(kf_records *r, const void *data, uint64_t size) {
    sender *out = &r->out;
    size = smaller(size, smaller(r->longest, room(r)));
    if (!size || out->unwritten || out->framed < out->appended) return 0;
    /* Starting over keeps to memory that is in cache, and a record that wraps costs two writes. */
    if (out->acknowledged == out->appended) out->origin = out->appended;
    uint64_t needed = out->appended - out->acknowledged + size;
    if (needed > out->capacity && !resize_ring(r, needed)) return -ENOMEM;
    size = record_length(r, out->appended, size);
    uint32_t crc = 0;
    if (r->has_checksums) crc = copy_with_crc32c(in_ring(out, out->appended), data, size);
    else copy_payload(in_ring(out, out->appended), data, size);
    out->appended += size;
    frame(r, size, crc);
    return (int64_t)size;
}

void kf_records_end(kf_records *r) { r->out.is_ending = 1; }

uint64_t kf_records_output(kf_records *r, kf_piece *pieces) {
    sender *out = &r->out;
    if (!out->unwritten) {
        if (!has_output(r)) return 0;
        uint64_t length = record_length(r, out->framed, out->appended - out->framed);
        int has_crc = length && r->has_checksums;
        frame(r, length, has_crc ? kf_crc32c(in_ring(out, out->framed), length, 0) : 0);
    }
    uint64_t of_payload = smaller(out->unwritten, out->current.length);
    uint64_t of_header = out->unwritten - of_payload;
    pieces[0] = (kf_piece){(char *)(&out->current + 1) - of_header, of_header};
    pieces[1] = (kf_piece){of_payload ? in_ring(out, out->framed - of_payload) : "", of_payload};
    return out->unwritten;
}

void kf_records_written(kf_records *r, uint64_t size) { r->out.unwritten -= size; }

/* Receiving */

static uint64_t bytes_held(const receiver *in) {
    return in->received - in->consumed + in->payload_bytes;
}

char *kf_records_space(kf_records *r, uint64_t *size) {
    receiver *in = &r->in;
    uint64_t held = bytes_held(in), wanted = smaller(SMALLEST_BUFFER, r->longest);
    int has_header = in->header_bytes == sizeof(header);
    /* Reading just as far as the next header lets every large payload start at the front. */
    if (has_header && in->current.length - in->payload_bytes + sizeof(header) > wanted)
        wanted = in->current.length - in->payload_bytes + sizeof(header);
    if (!held) in->start = 0;
    if (in->start + held + wanted > in->capacity) {
        /* Twice the need, so that moving takes time only in proportion to what arrives. */
        if (2 * (held + wanted) > in->capacity) {
            char *grown = realloc(in->buffer, 2 * (held + wanted));
            if (!grown) return NULL;
            in->buffer = grown;
            in->capacity = 2 * (held + wanted);
        }
        memmove(in->buffer, in->buffer + in->start, held);
        in->start = 0;
    }
    *size = wanted;
    return in->buffer + in->start + held;
}

static int accept_header(kf_records *r) {
    const header *h = &r->in.current;
    sender *out = &r->out;
    uint64_t written = out->framed - (out->unwritten ? out->current.length : 0);
    if (h->header_crc != crc_of_header(h) || h->offset != r->in.received ||
        h->length > r->longest ||
        h->offset + h->length - r->in.consumed > KF_MOST_WIDENING * r->window ||
        h->acknowledged < out->acknowledged || h->acknowledged > written ||
        h->flags > (h->length ? 0 : END) || (r->in.has_ended && h->flags != END))
        return 0;
    out->acknowledged = h->acknowledged;
    if (out->delivered < h->acknowledged) out->delivered = h->acknowledged;
    return 1;
}

/* Closes the gap that headers leave before new payload, by moving the shorter side. */
static void join_payload(receiver *in, char *payload, uint64_t size) {
    char *first = in->buffer + in->start;
    uint64_t held = bytes_held(in);
    if (first + held != payload && held < size) {
        memmove(payload - held, first, held);
        in->start = (uint64_t)(payload - held - in->buffer);
    } else if (first + held != payload) {
        memmove(first + held, payload, size);
    }
    in->payload_bytes += size;
}

int kf_records_filled(kf_records *r, uint64_t size) {
    receiver *in = &r->in;
    for (char *next = in->buffer + in->start + bytes_held(in), *end = next + size; next < end;) {
        if (in->header_bytes < sizeof(header)) {
            uint64_t part = smaller(sizeof(header) - in->header_bytes, (uint64_t)(end - next));
            memcpy((char *)&in->current + in->header_bytes, next, part);
            next += part;
            if ((in->header_bytes += part) < sizeof(header)) break;
            if (!accept_header(r)) {
                in->header_bytes = 0;
                return -EBADMSG;
            }
        }
        uint64_t length = in->current.length;
        uint64_t part = smaller(length - in->payload_bytes, (uint64_t)(end - next));
        join_payload(in, next, part);
        next += part;
        if (in->payload_bytes < length) break;
        in->header_bytes = in->payload_bytes = 0;
        const char *payload = in->buffer + in->start + bytes_held(in);
        if (r->has_checksums && kf_crc32c(payload, length, 0) != in->current.payload_crc)
            return -EBADMSG;
        in->received += length;
        in->has_ended = in->current.flags == END;
    }
    return 0;
}

kf_piece kf_records_peek(const kf_records *r) {
    const receiver *in = &r->in;
    return (kf_piece){in->buffer ? in->buffer + in->start : "", in->received - in->consumed};
}

void kf_records_consume(kf_records *r, uint64_t size) {
    r->in.start += size;
    r->in.consumed += size;
}

/* Both directions */

int kf_records_restart(kf_records *r, uint64_t peer_received) {
    sender *out = &r->out;
    if (peer_received < out->delivered || peer_received > out->appended) return -EPROTO;
    out->delivered = out->framed = peer_received;
    out->unwritten = out->has_framed_end = 0;
    r->in.header_bytes = r->in.payload_bytes = 0;
    r->in.reported = 0; /* any acknowledgement may have been lost */
    return 0;
}

void kf_records_widen(kf_records *r, uint64_t window) {
    if (window > r->out.window) r->out.window = smaller(window, KF_MOST_WIDENING * r->window);
}

void kf_records_shrink(kf_records *r) {
    uint64_t kept = r->out.appended - r->out.acknowledged, held = bytes_held(&r->in);
    if (r->out.capacity > r->window && kept <= r->window) resize_ring(r, kept);
    receiver *in = &r->in;
    char *buffer = in->capacity > r->window && held < r->window ? malloc(held + 1) : NULL;
    if (!buffer) return;
    memcpy(buffer, in->buffer + in->start, held);
    free(in->buffer);
    in->buffer = buffer, in->capacity = held, in->start = 0;
}

kf_records_state kf_records_look(const kf_records *r) {
    uint64_t kept = r->out.appended - r->out.acknowledged;
    return (kf_records_state){
        .appended = r->out.appended,
        .delivered = r->out.delivered,
        .received = r->in.received,
        .consumed = r->in.consumed,
        .room = room(r),
        .memory = r->out.capacity + r->in.capacity,
        .has_output = has_output(r),
        .peer_has_ended = r->in.has_ended,
        .is_ring_full =
            !room(r) || (r->out.capacity >= r->window && kept + r->longest > r->out.capacity),
        .awaits_acknowledgement = kept >= OWED(r),
    };
}
