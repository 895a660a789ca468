#include "memory_map.h"

#include <stddef.h>
#include <sys/mman.h>

char *kf_map_shared(int fd, uint64_t size, int writable) {
    void *memory = mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) return NULL;
    /* Best effort: a child that inherits the mapping merely keeps the memory alive. */
    (void)madvise(memory, size, MADV_DONTFORK);
    return memory;
}

void kf_unmap_shared(char *memory, uint64_t size) { munmap(memory, size); }
