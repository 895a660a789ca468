/* A small NCCL for tests, on the fake CUDA runtime. It has only the non-blocking mode.
 *
 * Each RULE is one that a caller of the real library must keep. Breaking it ends the process.
 * Work in progress advances only in ncclCommGetAsyncError, so a caller that does not poll always
 * loses the race. Ranks meet in a memfd of the process that made the id. */
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fake_gpu.h"

#define RULE(condition, text, ...) \
    if (!(condition)) fprintf(stderr, "fake NCCL: " text "\n", ##__VA_ARGS__), abort()

enum { RANKS = 8, STEPS = 4 * RANKS, CHUNK = 1 << 20, COLLECTIVES = 1 << 24 };
enum function { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SEND, RECEIVE };
enum state { JOINING, LAUNCHING, FINALIZING, READY, FINALIZED, FAILED, FREED };

/* Carries messages from one rank to another, a chunk at a time. */
typedef struct {
    _Atomic int full;
    size_t message_size;
    char bytes[CHUNK];
} channel;

/* What the ranks of a communicator share. Most of its pages are never touched. */
typedef struct {
    _Atomic int size, claimed /* a bit per rank */, joined, closed, aborts;
    char gpus[RANKS][128];
    _Atomic uint64_t collectives[COLLECTIVES]; /* as the first rank to start each one saw it */
    channel channels[2][RANKS][RANKS];         /* [is send or receive][from][to] */
} shared_memory;

typedef struct {
    int process, descriptor;
    ino_t inode;
} id_fields;

typedef struct {
    enum function function;
    unsigned type, op;
    int peer; /* or the root */
    size_t count, block_size, input_size, output_size;
    char *input, *output, *input_copy, *received /* a block from each sender */;
} step;

typedef struct {
    channel *channel;
    char *bytes;
    size_t size, chunks_moved;
    int sending, done;
} transfer;

typedef struct ncclComm communicator;

typedef struct {
    communicator *comm;
    stream *stream;
    int64_t number, ends_at;
    int step_count, transfer_count, earlier_aborts;
    step steps[STEPS];
    transfer transfers[STEPS * 2 * RANKS];
} kernel;

struct ncclComm {
    void *_Atomic thread; /* the one that is inside a call, or a group */
    enum state state;
    int rank, size, device, error;
    int64_t due, launched, finished, collectives;
    id_fields id;
    shared_memory *shared;
};

int64_t fake_nccl_inits, fake_nccl_launches, fake_nccl_aborts, fake_nccl_destroys,
    fake_nccl_unfinished;
int fake_nccl_async_error, fake_nccl_wrong_sums, fake_nccl_hang_init;

static kernel *launching[GPUS], *running[GPUS];
static __thread struct {
    int depth, error;
    kernel *kernel;
} group;

/* Kernels. The runtime's thread runs these. */

static float from_bfloat16(uint16_t bits) {
    return (union { uint32_t bits; float value; }){.bits = (uint32_t)bits << 16}.value;
}

static uint16_t to_bfloat16(float value) {
    uint32_t bits = (union { float value; uint32_t bits; }){.value = value}.bits;
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* Reduces the received blocks into the first. As in NCCL, every partial result is rounded, floats
 * are averaged by scaling each term, and max and min ignore a NaN. */
static void reduce(const step *call, int ranks) {
    unsigned op = call->op;
    int scaled = op == ncclAvg && call->type >= ncclFloat16;
#define FOLD(name, T, READ, ROUND)                                                     \
    if (call->type == name)                                                            \
        for (T *x = (T *)call->received, *end = x + call->count; x < end; x++) {       \
            __auto_type scale = READ(ROUND(scaled ? 1.0 / ranks : 1));                 \
            T result = ROUND(READ(*x) * scale);                                        \
            for (int rank = 1; rank < ranks; rank++) {                                 \
                __auto_type a = READ(result);                                          \
                __auto_type b = READ(ROUND(READ(x[rank * call->count]) * scale));      \
                result = ROUND(op == ncclProd  ? a * b                                 \
                               : op == ncclMax ? (a > b || b != b ? a : b)             \
                               : op == ncclMin ? (a < b || b != b ? a : b) : a + b);   \
            }                                                                          \
            *x = op == ncclAvg && !scaled ? result / ranks : result;                   \
        }
#define PLAIN(name, T) FOLD(name, T, , (T))
    PLAIN(ncclInt8, int8_t) PLAIN(ncclUint8, uint8_t) PLAIN(ncclInt32, int32_t)
    PLAIN(ncclUint32, uint32_t) PLAIN(ncclInt64, int64_t) PLAIN(ncclUint64, uint64_t)
    PLAIN(ncclFloat16, _Float16) PLAIN(ncclFloat32, float) PLAIN(ncclFloat64, double)
    FOLD(ncclBfloat16, uint16_t, from_bfloat16, to_bfloat16)
}

static int reduces(enum function function) {
    return function == ALL_REDUCE || function == REDUCE || function == REDUCE_SCATTER;
}

static int has_message(const step *call, int rank, int from, int to) {
    if (call->function == SEND) return from == rank && to == call->peer;
    if (call->function == RECEIVE) return from == call->peer && to == rank;
    if (call->function == BROADCAST) return from == call->peer;
    return call->function != REDUCE || to == call->peer;
}

static void check_order(communicator *comm, const step *call) {
    uint64_t ours = call->count << 20 | 1 << 16, theirs = 0;
    ours |= call->function << 12 | call->type << 8 | call->op << 4 | call->peer;
    RULE(comm->collectives < COLLECTIVES, "too many collectives for the fake");
    atomic_compare_exchange_strong(&comm->shared->collectives[comm->collectives++], &theirs, ours);
    RULE(!theirs || theirs == ours,
         "ranks must run the same collectives in the same order: number %ld is %zu elements with "
         "function, type, op and root %04zx on rank %d, but %zu with %04zx on another",
         comm->collectives, ours >> 20, ours & 0xFFFF, comm->rank, theirs >> 20, theirs & 0xFFFF);
}

static void start_step(kernel *work, step *call) {
    communicator *comm = work->comm;
    int rank = comm->rank, direct = call->function >= SEND;
    size_t block = call->block_size;
    if (!direct) check_order(comm, call);
    call->input_copy = malloc(call->input_size);
    if (call->input) memcpy(call->input_copy, call->input, call->input_size);
    char *next = call->received = malloc(block * comm->size);
    for (int peer = 0; peer < comm->size; peer++) {
        char *sent = call->input_copy + (call->function == REDUCE_SCATTER ? peer * block : 0);
        channel *out = &comm->shared->channels[direct][rank][peer];
        channel *in = &comm->shared->channels[direct][peer][rank];
        if (call->function != RECEIVE && has_message(call, rank, rank, peer))
            work->transfers[work->transfer_count++] = (transfer){out, sent, block, .sending = 1};
        if (call->function != SEND && has_message(call, rank, peer, rank)) {
            work->transfers[work->transfer_count++] = (transfer){in, next, block, .sending = 0};
            next += block;
        }
    }
}

/* A send is done only when its last chunk has been taken: NCCL promises no buffering. */
static void move_chunk(transfer *message) {
    channel *link = message->channel;
    size_t offset = message->chunks_moved * CHUNK, left = message->size - offset;
    size_t size = left < CHUNK ? left : CHUNK;
    if (link->full == message->sending) return;
    if (message->sending) {
        if ((message->done = offset > message->size)) return;
        link->message_size = message->size;
        memcpy(link->bytes, message->bytes + offset, size);
    } else {
        RULE(link->message_size == message->size, "a Send of %zu bytes met a Recv of %zu",
             link->message_size, message->size);
        memcpy(message->bytes + offset, link->bytes, size);
        message->done = size < CHUNK;
    }
    message->chunks_moved++;
    link->full = message->sending;
}

static int exchange(kernel *work) {
    char taken[2 * RANKS * RANKS][2] = {0}; /* messages on one channel go in turn */
    int done = 1;
    for (transfer *each = work->transfers; each < work->transfers + work->transfer_count; each++) {
        size_t index = each->channel - &work->comm->shared->channels[0][0][0];
        if (!each->done && !taken[index][each->sending]++) move_chunk(each);
        done &= each->done;
    }
    return done;
}

static int end_kernel(kernel *work, int aborted) {
    for (step *call = work->steps; call < work->steps + work->step_count; call++) {
        if (call->output && aborted) {
            memset(call->output, POISON, call->output_size);
        } else if (call->output) {
            if (reduces(call->function)) reduce(call, work->comm->size);
            memcpy(call->output, call->received, call->output_size);
            if (call->function == ALL_REDUCE && fake_nccl_wrong_sums)
                call->output[call->output_size - 1] ^= 0x40;
        }
        free(call->input_copy);
        free(call->received);
    }
    if (running[work->comm->device] == work) running[work->comm->device] = NULL;
    work->comm->finished++;
    fake_nccl_unfinished--;
    free(work);
    return 1;
}

static int poll_kernel(void *argument) {
    kernel *work = argument;
    communicator *comm = work->comm;
    if (comm->state == FREED) return end_kernel(work, 1);
    if (running[comm->device] != work) {
        /* NCCL keeps the kernels of one communicator in order, whatever their streams. */
        if (running[comm->device] || work->number != comm->finished) return 0;
        if (!fake_may_run(KERNEL)) return 0;
        running[comm->device] = work;
        work->earlier_aborts = comm->shared->aborts;
        for (int i = 0; i < work->step_count; i++) start_step(work, &work->steps[i]);
    }
    /* A peer's abort spoils a running kernel, and leaves a later one waiting for ever. */
    if (comm->shared->aborts != work->earlier_aborts) return end_kernel(work, 1);
    if (work->earlier_aborts || !exchange(work)) return 0;
    if (!work->ends_at) work->ends_at = microseconds() + DELAY_MICROSECONDS;
    return microseconds() >= work->ends_at && end_kernel(work, 0);
}

/* Communicators. */

static int in_group(communicator *comm) { return group.kernel && group.kernel->comm == comm; }

static communicator *enter(communicator *comm) {
    RULE(comm, "the communicator is null");
    void *other = atomic_exchange(&comm->thread, &group);
    RULE(!other || other == &group, "two threads are inside NCCL for one communicator");
    nanosleep(&(struct timespec){.tv_nsec = 1000}, NULL); /* gives a second thread its chance */
    RULE(comm->state != FREED, "a communicator was used after Abort or Destroy");
    return comm;
}

static void leave(communicator **comm) {
    if (!in_group(*comm)) (*comm)->thread = NULL;
}

#define ENTER(comm) __attribute__((cleanup(leave))) communicator *entered = enter(comm); LOCKED
#define MAY_FAIL for (int code = fake_failure(__func__); code;) return code
#define NOT_IN_PROGRESS(comm, call) \
    RULE(comm->state >= READY, "%s was called while the communicator was in progress", call)

static int begin(communicator *comm, enum state state) {
    comm->state = state;
    comm->due = microseconds() + DELAY_MICROSECONDS;
    return ncclInProgress;
}

static void put_on_stream(communicator *comm) {
    kernel *work = launching[comm->device];
    launching[comm->device] = NULL;
    fake_launch(work->stream, poll_kernel, work);
    comm->state = READY;
}

static void set_error(communicator *comm, int code) {
    if (comm->state == LAUNCHING) put_on_stream(comm);
    comm->state = FAILED;
    comm->error = code;
}

static void join(communicator *comm) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", comm->id.process, comm->id.descriptor);
    int file = stat(path, &status) || status.st_ino != comm->id.inode ? -1 : open(path, O_RDWR);
    if (file < 0) return set_error(comm, ncclSystemError);
    shared_memory *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    RULE(shared != MAP_FAILED, "the fake is out of memory");
    comm->shared = shared;
    int size = atomic_exchange(&shared->size, comm->size), bit = 1 << comm->rank;
    RULE(!size || size == comm->size, "ranks must agree on their number");
    RULE(!(atomic_fetch_or(&shared->claimed, bit) & bit), "a rank joined twice with one id");
    snprintf(shared->gpus[comm->rank], sizeof *shared->gpus, "%d %s", fake_gpu(comm->device),
             getenv("NCCL_HOSTID") ?: "");
    shared->joined++;
}

static void finish_joining(communicator *comm) {
    shared_memory *shared = comm->shared;
    if (!shared || shared->joined < comm->size) return;
    if (comm->id.process == getpid() && !shared->closed++) close(comm->id.descriptor);
    comm->state = READY;
    if (atoi(getenv("NCCL_MULTI_RANK_GPU_ENABLE") ?: "0") == 1) return;
    for (int a = 0; a < comm->size; a++)
        for (int b = 0; b < a; b++)
            if (!strcmp(shared->gpus[a], shared->gpus[b])) set_error(comm, ncclInvalidUsage);
}

/* The struct stays, so that a later use can be noticed. */
static int release(communicator *comm) {
    RULE(!in_group(comm), "a communicator was freed inside a group that uses it");
    comm->state = FREED;
    while (comm->finished < comm->launched) fake_pause();
    if (comm->shared) munmap(comm->shared, sizeof *comm->shared);
    return 0;
}

ncclResult_t ncclGetVersion(int *version) {
    LOCKED;
    MAY_FAIL;
    *version = atoi(getenv("FAKE_NCCL_VERSION") ?: "23007");
    return 0;
}

const char *ncclGetErrorString(ncclResult_t code) {
    return code == ncclInvalidUsage ? "invalid usage" : "fake";
}

const char *ncclGetLastError(communicator *comm) {
    if (comm) {
        ENTER(comm);
        NOT_IN_PROGRESS(comm, __func__);
        if (comm->error == ncclInvalidUsage) return "Duplicate GPU detected";
    }
    return "the fake was told to fail";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    LOCKED;
    MAY_FAIL;
    struct stat status;
    int file = memfd_create("fake-nccl", MFD_CLOEXEC);
    if (ftruncate(file, sizeof(shared_memory)) || fstat(file, &status)) return ncclSystemError;
    memset(id, POISON, sizeof *id);
    /* At the end, so that an id that was cut short does not work. */
    id_fields fields = {getpid(), file, status.st_ino};
    memcpy(id->internal + sizeof *id - sizeof fields, &fields, sizeof fields);
    return 0;
}

ncclResult_t ncclCommInitRankConfig(communicator **created, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    LOCKED;
    RULE(config && config->size >= 32 && config->magic == NCCL_API_MAGIC &&
         config->version >= 21400, "the config needs its size, magic and version");
    RULE(config->blocking == 0, "only non-blocking communicators can be aborted");
    RULE((config->minCTAs > 0 || config->minCTAs == INT_MIN) &&
         (config->maxCTAs > 0 || config->maxCTAs == INT_MIN) &&
         (config->cgaClusterSize >= 0 || config->cgaClusterSize == INT_MIN),
         "unset fields of the config must be INT_MIN");
    RULE(rank >= 0 && rank < size && size <= RANKS, "rank %d of %d is out of range", rank, size);
    RULE(fake_gpu(fake_current_device) >= 0, "a communicator needs a GPU");
    MAY_FAIL;
    communicator *comm = *created = malloc(sizeof *comm);
    *comm = (communicator){.rank = rank, .size = size, .device = fake_current_device};
    memcpy(&comm->id, id.internal + sizeof id - sizeof comm->id, sizeof comm->id);
    fake_nccl_inits++;
    begin(comm, JOINING);
    if (!fake_nccl_hang_init) join(comm);
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(communicator *comm, ncclResult_t *result) {
    ENTER(comm);
    MAY_FAIL;
    if (fake_nccl_async_error) {
        if (fake_nccl_async_error != ncclInProgress) set_error(comm, fake_nccl_async_error);
    } else if (microseconds() >= comm->due) {
        if (comm->state == JOINING) finish_joining(comm);
        if (comm->state == LAUNCHING) put_on_stream(comm);
        if (comm->state == FINALIZING && comm->finished == comm->launched) comm->state = FINALIZED;
    }
    *result = comm->state < READY ? ncclInProgress : comm->error;
    return 0;
}

ncclResult_t ncclCommFinalize(communicator *comm) {
    ENTER(comm);
    NOT_IN_PROGRESS(comm, __func__);
    RULE(comm->state != FINALIZED, "a communicator was finalized twice");
    MAY_FAIL;
    return comm->error ?: begin(comm, FINALIZING);
}

ncclResult_t ncclCommDestroy(communicator *comm) {
    ENTER(comm);
    RULE(comm->state == FINALIZED, "Destroy needs a finished Finalize");
    MAY_FAIL;
    fake_nccl_destroys++;
    return release(comm);
}

ncclResult_t ncclCommAbort(communicator *comm) {
    ENTER(comm);
    MAY_FAIL;
    fake_nccl_aborts++;
    if (comm->state == LAUNCHING) put_on_stream(comm);
    if (comm->shared) comm->shared->aborts++;
    return release(comm);
}

/* Launches. */

static int end_group(int error) {
    if (error) group.error = error;
    if (--group.depth) return error;
    kernel *work = group.kernel;
    error = group.error;
    group.kernel = NULL;
    group.error = 0;
    fake_nccl_launches += !error;
    if (work) work->comm->thread = NULL;
    if (!work || error) return free(work), error;

    communicator *comm = work->comm;
    int unmatched = 0;
    for (step *call = work->steps; call < work->steps + work->step_count; call++)
        if (call->peer == comm->rank)
            unmatched += (call->function == SEND) - (call->function == RECEIVE);
    RULE(!unmatched, "a rank's Send to itself and its Recv must be in one group");
    RULE(!launching[comm->device], "two communicators of one device are launching at once");
    launching[comm->device] = work;
    work->number = comm->launched++;
    fake_nccl_unfinished++;
    return begin(comm, LAUNCHING);
}

static char *device_bytes(communicator *comm, const void *address, size_t size) {
    char *bytes = size ? fake_device_bytes(address, size, comm->device) : NULL;
    RULE(bytes || !size, "%zu bytes at %p are not within one allocation of device %d", size,
         address, comm->device);
    return bytes;
}

static void locate(communicator *comm, step *call, const void *input, void *output) {
    static const size_t item_sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    RULE(call->type <= ncclBfloat16 && call->op <= ncclAvg, "the type or op is out of range");
    RULE(call->peer >= 0 && call->peer < comm->size, "the root or peer is out of range");
    enum function function = call->function;
    size_t block = call->block_size = call->count * item_sizes[call->type];
    int root = call->peer == comm->rank;
    if (function != RECEIVE && (function != BROADCAST || root))
        call->input_size = block * (function == REDUCE_SCATTER ? comm->size : 1);
    if (function != SEND && (function != REDUCE || root))
        call->output_size = block * (function == ALL_GATHER ? comm->size : 1);
    call->input = device_bytes(comm, input, call->input_size);
    call->output = device_bytes(comm, output, call->output_size);
    if (!overlap(call->input, call->input_size, call->output, call->output_size)) return;
    ssize_t shift = (function == ALL_GATHER) - (function == REDUCE_SCATTER);
    RULE(call->input - call->output == shift * comm->rank * (ssize_t)block,
         "input and output overlap, but not as NCCL's in-place form has it");
}

static int overwrites(const step *a, const step *b) {
    return overlap(a->output, a->output_size, b->input, b->input_size) ||
           overlap(a->output, a->output_size, b->output, b->output_size);
}

static int add_step(const char *name, step call, const void *input, void *output,
                    communicator *comm, stream *queue) {
    ENTER(comm);
    NOT_IN_PROGRESS(comm, name);
    RULE(comm->state != FINALIZED, "a communicator was used after Finalize");
    RULE(queue = fake_find_stream(queue, comm->device), "the stream is not of device %d",
         comm->device);
    locate(comm, &call, input, output);
    if (!group.kernel) {
        group.kernel = calloc(1, sizeof *group.kernel);
        group.kernel->comm = comm;
        group.kernel->stream = queue;
    }
    kernel *work = group.kernel;
    RULE(work->comm == comm && work->stream == queue && work->step_count < STEPS,
         "a group of the fake has one communicator, one stream and at most %d steps", STEPS);
    for (step *other = work->steps; other < work->steps + work->step_count; other++)
        RULE(!overwrites(other, &call) && !overwrites(&call, other), "steps of a group overlap");
    work->steps[work->step_count++] = call;
    group.depth++; /* a lone call is a group of its own */
    return end_group(fake_failure(name) ?: comm->error);
}

ncclResult_t ncclGroupStart(void) {
    LOCKED;
    MAY_FAIL;
    group.depth++;
    return 0;
}

ncclResult_t ncclGroupEnd(void) {
    LOCKED;
    RULE(group.depth, "GroupEnd was called outside a group");
    return end_group(fake_failure(__func__));
}

#define STEP(function, input, output, op, peer) \
    add_step(__func__, (step){function, type, op, peer, .count = count}, input, output, comm, queue)

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, communicator *comm, stream *queue) {
    return STEP(ALL_REDUCE, input, output, op, 0);
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, communicator *comm, stream *queue) {
    return STEP(REDUCE, input, output, op, root);
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, communicator *comm, stream *queue) {
    return STEP(BROADCAST, input, output, 0, root);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           communicator *comm, stream *queue) {
    return STEP(ALL_GATHER, input, output, 0, 0);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, communicator *comm, stream *queue) {
    return STEP(REDUCE_SCATTER, input, output, op, 0);
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      communicator *comm, stream *queue) {
    return STEP(SEND, input, NULL, 0, peer);
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, communicator *comm,
                      stream *queue) {
    return STEP(RECEIVE, NULL, output, 0, peer);
}
