/* Compiles only if our declarations of CUDA and NCCL agree with NVIDIA's. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <type_traits>

#define _Atomic
#include "cuda/nccl_api.h"
#include "nccl_program.h"

/* One of their types as we spell it. */
template <class T, class = void> struct Ours { using type = T; };
template <class T> using ours = typename Ours<T>::type;
template <class T> struct Ours<T, std::enable_if_t<std::is_enum_v<T> && sizeof(T) == sizeof(int)>> {
    using type = int;
};
template <class T> struct Ours<T *> { using type = ours<T> *; };
template <class T> struct Ours<const T *> { using type = const ours<T> *; };
template <class R, class... A> struct Ours<R(A...)> { using type = ours<R>(ours<A>...); };
template <> struct Ours<cudaPointerAttributes> { using type = cuda_pointer_attributes; };
template <> struct Ours<ncclUniqueId> { using type = nccl_id; };
template <> struct Ours<ncclConfig_t> { using type = nccl_config; };

#define SAME_TYPE(our, their) \
    static_assert(std::is_same_v<decltype(our), ours<decltype(their)>>, "type of " #their);
#define SAME_FIELD(type, our, their)         \
    SAME_TYPE(ours<type>::our, type::their) \
    static_assert(offsetof(ours<type>, our) == offsetof(type, their), "offset of " #their);
#define SAME(our, their) static_assert((long)our == (long)their, "value of " #our);

/* A header may turn a name into that of a later version, but dlsym would find the first. */
#define TEXT(name) #name
#define SAME_CALL(table, name, symbol, text)        \
    SAME_TYPE(table::name, &symbol)                 \
    static_assert(sizeof TEXT(symbol) == sizeof text, text " is renamed");
#define CUDA_CALL(result, name, ...) SAME_CALL(kf_cuda_calls, name, cuda##name, "cuda" #name)
#define NCCL_CALL(result, name, ...) SAME_CALL(kf_nccl_calls, name, nccl##name, "nccl" #name)
CUDA_CALLS(CUDA_CALL)
NCCL_CALLS(NCCL_CALL)
SAME_CALL(kf_cuda_calls, context_state, cuDevicePrimaryCtxGetState, "cuDevicePrimaryCtxGetState")

SAME_FIELD(cudaPointerAttributes, type, type)
SAME_FIELD(cudaPointerAttributes, device, device)
static_assert(sizeof(cuda_pointer_attributes) >= sizeof(cudaPointerAttributes));
static_assert(alignof(cuda_pointer_attributes) == alignof(cudaPointerAttributes));

SAME_FIELD(ncclUniqueId, bytes, internal)
SAME(sizeof(nccl_id), sizeof(ncclUniqueId))

SAME_FIELD(ncclConfig_t, size, size)
SAME_FIELD(ncclConfig_t, magic, magic)
SAME_FIELD(ncclConfig_t, version, version)
SAME_FIELD(ncclConfig_t, blocking, blocking)
SAME_FIELD(ncclConfig_t, cluster_size, cgaClusterSize)
SAME_FIELD(ncclConfig_t, min_blocks, minCTAs)
SAME_FIELD(ncclConfig_t, max_blocks, maxCTAs)
SAME_FIELD(ncclConfig_t, network, netName)
SAME(sizeof(nccl_config), offsetof(ncclConfig_t, splitShare)) /* the first field after 2.17 */

SAME(NCCL_CONFIG_VERSION, NCCL_VERSION(2, 17, 0))
SAME(NCCL_CONFIG_MAGIC, NCCL_API_MAGIC)
SAME(NCCL_UNSET, NCCL_CONFIG_UNDEF_INT)
SAME(NCCL_IN_PROGRESS, ncclInProgress)

SAME(KF_NCCL_INT8, ncclInt8)
SAME(KF_NCCL_UINT8, ncclUint8)
SAME(KF_NCCL_INT32, ncclInt32)
SAME(KF_NCCL_UINT32, ncclUint32)
SAME(KF_NCCL_INT64, ncclInt64)
SAME(KF_NCCL_UINT64, ncclUint64)
SAME(KF_NCCL_FLOAT16, ncclFloat16)
SAME(KF_NCCL_FLOAT32, ncclFloat32)
SAME(KF_NCCL_FLOAT64, ncclFloat64)
SAME(KF_NCCL_BFLOAT16, ncclBfloat16)
SAME(KF_NCCL_SUM, ncclSum)
SAME(KF_NCCL_PROD, ncclProd)
SAME(KF_NCCL_MAX, ncclMax)
SAME(KF_NCCL_MIN, ncclMin)
SAME(KF_NCCL_AVG, ncclAvg)

SAME(CUDA_OUT_OF_MEMORY, cudaErrorMemoryAllocation)
SAME(CUDA_NO_DEVICE, cudaErrorNoDevice)
SAME(CUDA_INVALID_DEVICE, cudaErrorInvalidDevice)
SAME(CUDA_NOT_READY, cudaErrorNotReady)
SAME(CUDA_MEMORY_UNREGISTERED, cudaMemoryTypeUnregistered)
SAME(CUDA_HOST_ALLOC_PORTABLE, cudaHostAllocPortable)
SAME(CUDA_STREAM_NON_BLOCKING, cudaStreamNonBlocking)
SAME(CUDA_EVENT_NO_TIMING, cudaEventDisableTiming)
SAME(CUDA_COPY_INFER_DIRECTION, cudaMemcpyDefault)
SAME(CUDA_CAPTURE_RELAXED, cudaStreamCaptureModeRelaxed)
#define cudaStream_t long /* a cast to a pointer is no constant */
SAME(CUDA_LEGACY_STREAM, cudaStreamLegacy)
