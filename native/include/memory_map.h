/* Maps shared memory. Python's own mmap copies the descriptor, which would cost one per peer. */
#pragma once
#include <stdint.h>

/* Shared, and absent from forked children. Returns NULL and sets errno on failure. */
char *kf_map_shared(int fd, uint64_t size, int writable);
void kf_unmap_shared(char *memory, uint64_t size);
