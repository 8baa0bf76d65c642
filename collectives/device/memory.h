/* Buffers that are where a user's tensor is: in its memory, and on its stream. */
#ifndef COLLECTIVES_DEVICE_MEMORY_H
#define COLLECTIVES_DEVICE_MEMORY_H

#include "collectives/device/device.h"

/* Zeroed, or NULL. The caller may hold on to it in a forked child. */
void *memory_allocate(const convoy_tensor *place, size_t size);
/* Accepts NULL. */
void memory_free(const convoy_tensor *place, void *memory, size_t size);
void memory_zero(const convoy_tensor *place, void *to, size_t size);
void memory_copy(const convoy_tensor *place, void *to, const void *from, size_t size);

/* Runs the kernel `combine`, `codec` or `outer` there. */
void memory_run(const convoy_tensor *place, enum kernel kernel, const void *work, size_t threads);

static inline convoy_tensor memory_view(const convoy_tensor *place, const void *data, size_t count,
                                        convoy_dtype dtype) {
    return (convoy_tensor){(void *)data, count, dtype, .memory = place->memory, place->stream};
}

#endif
