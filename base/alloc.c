#include "base/alloc.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

bool array_reserve(void *array, size_t *capacity, size_t needed, size_t item_size) {
    if (needed <= *capacity)
        return true;
    size_t grown = MAX(needed, MAX(2 * *capacity, 8));
    void *items = NULL;
    memcpy(&items, array, sizeof items);
    items = reallocarray(items, grown, item_size);
    if (!items)
        return false;
    memcpy(array, &items, sizeof items);
    *capacity = grown;
    return true;
}

void *pages_allocate(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    madvise(pages, size, MADV_HUGEPAGE);
    madvise(pages, size, MADV_DONTFORK);
    return pages;
}

void pages_free(void *pages, size_t size) {
    if (pages)
        munmap(pages, size);
}
