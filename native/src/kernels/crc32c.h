#pragma once
#include <stdint.h>

/* Copies, and returns what kf_crc32c would. The ranges must not overlap. */
uint32_t copy_with_crc32c(char *target, const char *source, uint64_t size);
