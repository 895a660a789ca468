/* The part of NCCL that we use. tests/native/test_nvidia_headers.py holds it against nccl.h. */
#pragma once
#include "cuda/runtime.h"

typedef struct ncclComm nccl_comm;

typedef struct {
    char bytes[128];
} nccl_id;

/* The fields of version 2.17. NCCL takes its defaults for those that it has added since. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_blocks, max_blocks;
    const char *network;
} nccl_config;

#define NCCL_CONFIG_MAGIC 0xcafebeef
enum { NCCL_CONFIG_VERSION = 21700, NCCL_UNSET = -2147483647 - 1, NCCL_IN_PROGRESS = 7 };

#define NCCL_CALLS(CALL)                                                                         \
    CALL(int, GetVersion, int *)                                                                 \
    CALL(int, GetUniqueId, nccl_id *)                                                            \
    CALL(const char *, GetErrorString, int)                                                      \
    CALL(const char *, GetLastError, nccl_comm *)                                                \
    CALL(int, CommInitRankConfig, nccl_comm **, int, nccl_id, int, nccl_config *)                \
    CALL(int, CommGetAsyncError, nccl_comm *, int *)                                             \
    CALL(int, CommFinalize, nccl_comm *)                                                         \
    CALL(int, CommDestroy, nccl_comm *)                                                          \
    CALL(int, CommAbort, nccl_comm *)                                                            \
    CALL(int, GroupStart, void)                                                                  \
    CALL(int, GroupEnd, void)                                                                    \
    CALL(int, AllReduce, const void *, void *, size_t, int, int, nccl_comm *, cuda_stream *)     \
    CALL(int, Reduce, const void *, void *, size_t, int, int, int, nccl_comm *, cuda_stream *)   \
    CALL(int, Broadcast, const void *, void *, size_t, int, int, nccl_comm *, cuda_stream *)     \
    CALL(int, AllGather, const void *, void *, size_t, int, nccl_comm *, cuda_stream *)          \
    CALL(int, ReduceScatter, const void *, void *, size_t, int, int, nccl_comm *, cuda_stream *) \
    CALL(int, Send, const void *, size_t, int, int, nccl_comm *, cuda_stream *)                  \
    CALL(int, Recv, void *, size_t, int, int, nccl_comm *, cuda_stream *)

typedef struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    NCCL_CALLS(DECLARE)
#undef DECLARE
    int version;
} kf_nccl_calls;

extern const kf_nccl_calls *_Atomic kf_nccl;
