/* Chooses the kernel set for this processor, and the kernel for each call. */
#include <stdatomic.h>
#include <string.h>

#include "common/common.h"
#include "int8.h"
#include "kernel_set.h"
#include "kernels/copy.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

static const kf_kernel_set *available[4]; /* best first, then NULL */
static const kf_kernel_set *_Atomic selected;

__attribute__((constructor)) static void find_kernel_sets(void) {
    int count = 0;
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq"))
        available[count++] = &kf_kernels_avx512;
    unsigned eax, ebx, ecx, edx; /* Older compilers cannot be asked about F16C by name. */
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C)
        available[count++] = &kf_kernels_avx2;
#elif defined(__aarch64__)
    available[count++] = &kf_kernels_neon;
#endif
    available[count] = &kf_kernels_portable;
    selected = available[0];
}

const char *kf_instructions_available(int index) {
    for (int i = 0; available[i]; i++)
        if (i == index) return available[i]->name;
    return NULL;
}

const char *kf_instructions_selected(void) { return selected->name; }

int kf_instructions_select(const char *name) {
    for (int i = 0; available[i]; i++) {
        if (strcmp(available[i]->name, name) == 0) {
            selected = available[i];
            return 0;
        }
    }
    return -1;
}

uint64_t kf_type_size(int type) {
    static const uint8_t sizes[] = {
        [KF_BOOL] = 1,
        [KF_INT8] = 1, [KF_INT16] = 2, [KF_INT32] = 4, [KF_INT64] = 8,
        [KF_UINT8] = 1, [KF_UINT16] = 2, [KF_UINT32] = 4, [KF_UINT64] = 8,
        [KF_FLOAT16] = 2, [KF_BFLOAT16] = 2, [KF_FLOAT32] = 4, [KF_FLOAT64] = 8,
        [KF_COMPLEX64] = 8, [KF_COMPLEX128] = 16,
    };
    return sizes[type];
}

int kf_partial_type(int type) {
    return type == KF_FLOAT16 || type == KF_BFLOAT16 ? KF_FLOAT32 : type;
}

/* A thread may have been told to flush subnormals or to round differently, for instance by
 * torch.set_flush_denormal. Its rank would then disagree with the others. */
#if defined(__x86_64__)
enum { UNUSUAL_MODES = 0xE040 }; /* MXCSR: flush to zero, rounding, denormals are zero */
static uint64_t float_modes(void) { return _mm_getcsr(); }
static void set_float_modes(uint64_t modes) { _mm_setcsr((unsigned)modes); }
#elif defined(__aarch64__)
enum { UNUSUAL_MODES = 0x05C80000 }; /* FPCR: other half format, flush to zero, rounding */
static uint64_t float_modes(void) {
    uint64_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    return modes;
}
static void set_float_modes(uint64_t modes) {
    __asm__ volatile("msr fpcr, %0" : : "r"(modes) : "memory");
}
#else
enum { UNUSUAL_MODES = 0 };
static uint64_t float_modes(void) { return 0; }
static void set_float_modes(uint64_t modes) { (void)modes; }
#endif

/* Returns the thread's own modes, for restore_modes. */
static inline uint64_t use_usual_modes(void) {
    uint64_t modes = float_modes();
    if (modes & UNUSUAL_MODES) set_float_modes(modes & ~(uint64_t)UNUSUAL_MODES);
    return modes;
}

static inline void restore_modes(uint64_t modes) {
    if (modes & UNUSUAL_MODES) set_float_modes(modes);
}

void reduce_and_copy(void *target, void *copy, int target_type, const kf_operand *operands,
                     int operand_count, uint64_t count, int op, uint32_t divisor) {
    if (count == 0) return;
    uint64_t bytes = count * kf_type_size(target_type);
    if (operand_count == 1 && operands[0].type == target_type && divisor == 1) {
        if (target != operands[0].data) copy_payload(target, operands[0].data, bytes);
        if (copy) copy_payload(copy, target, bytes);
        return;
    }

    int type = target_type;
    for (int i = 0; type == KF_FLOAT32 && i < operand_count; i++) type = operands[i].type;
    if (type >= KF_COMPLEX64 && op == KF_SUM) {
        type = type == KF_COMPLEX64 ? KF_FLOAT32 : KF_FLOAT64;
        count *= 2;
    }

    reduction call = {target, copy, operands, count, target_type, operand_count, op, divisor};
    uint64_t modes = use_usual_modes();
    atomic_load_explicit(&selected, memory_order_relaxed)->kernels[type][op](&call);
    restore_modes(modes);
    if (copy && type >= KF_COMPLEX64) copy_payload(copy, target, bytes);
}

void kf_reduce(void *target, int target_type, const kf_operand *operands, int operand_count,
               uint64_t count, int op, uint32_t divisor) {
    reduce_and_copy(target, NULL, target_type, operands, operand_count, count, op, divisor);
}

uint64_t kf_packed_bytes(int type, uint64_t count) {
    return count + (count + KF_INT8_BLOCK - 1) / KF_INT8_BLOCK * kf_type_size(type);
}

void kf_pack(void *packed, const void *values, void *errors, int type, uint64_t count) {
    const kf_kernel_set *set = selected;
    uint64_t modes = use_usual_modes(), size = kf_type_size(type);
    for (uint64_t at = 0; at < count; at += KF_INT8_BLOCK)
        set->pack[type == KF_FLOAT64](
            (char *)packed + kf_packed_bytes(type, at), (const char *)values + at * size,
            errors ? (char *)errors + at * size : NULL, smaller(count - at, KF_INT8_BLOCK));
    restore_modes(modes);
}

void kf_unpack(void *values, const void *packed, int type, uint64_t count) {
    const kf_kernel_set *set = selected;
    uint64_t modes = use_usual_modes(), size = kf_type_size(type);
    for (uint64_t at = 0; at < count; at += KF_INT8_BLOCK)
        set->unpack[type == KF_FLOAT64]((char *)values + at * size,
                                        (const char *)packed + kf_packed_bytes(type, at),
                                        smaller(count - at, KF_INT8_BLOCK));
    restore_modes(modes);
}
