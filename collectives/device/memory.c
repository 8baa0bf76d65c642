#include "collectives/device/memory.h"

#include "base/alloc.h"
#include "collectives/reduce.h"
#include <string.h>
#include <sys/mman.h>

void *memory_allocate(const convoy_tensor *place, size_t size) {
    size = MAX(size, 1);
    void *memory = on_device(place) ? gpu->allocate(size, false) : pages_allocate(size);
    if (memory && on_device(place))
        gpu->zero(memory, size, place->stream);
    else if (memory)
        madvise(memory, size, MADV_DOFORK);
    return memory;
}

void memory_free(const convoy_tensor *place, void *memory, size_t size) {
    if (memory && on_device(place))
        gpu->release(memory, false);
    else
        pages_free(memory, MAX(size, 1));
}

void memory_zero(const convoy_tensor *place, void *to, size_t size) {
    if (on_device(place))
        gpu->zero(to, size, place->stream);
    else if (size)
        memset(to, 0, size);
}

void memory_copy(const convoy_tensor *place, void *to, const void *from, size_t size) {
    if (on_device(place))
        gpu->copy(to, from, size, place->stream);
    else if (size && to != from)
        memcpy(to, from, size);
}

void memory_run(const convoy_tensor *place, enum kernel kernel, const void *work, size_t threads) {
    if (on_device(place))
        gpu->launch(kernel, work, threads, place->stream);
    else
        host_kernel(kernel, work);
}
