/* The int8 form of floats, in which a compressed all-reduce sends them.
 *
 * A block is its largest finite magnitude m, as a float of the values' type, and then one byte for
 * each value x: round(x / m * 126), or 127 for infinity, -127 for its negative and -128 for NaN.
 * Only the last block may be short.
 *
 * 126 steps each way leave those three codes free. With m itself as the scale, no subnormal or huge
 * block needs a path of its own. */
#pragma once
#include <stdint.h>

#define KF_INT8_BLOCK 256

/* `type` is KF_FLOAT32 or KF_FLOAT64. Arrays of values must be aligned, and `packed` need not be. */
uint64_t kf_packed_bytes(int type, uint64_t count);
/* `errors`, unless NULL, gets what rounding took from each value, or 0 if that is not finite. */
void kf_pack(void *packed, const void *values, void *errors, int type, uint64_t count);
void kf_unpack(void *values, const void *packed, int type, uint64_t count);
