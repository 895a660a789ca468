/* For payloads, in place of memcpy. The ranges must not overlap. */
#pragma once
#include <stdint.h>

void copy_payload(char *target, const char *source, uint64_t bytes);
