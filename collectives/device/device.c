#include "collectives/device/device.h"

#include "base/alloc.h"
#include "collectives/module.h"
#include <pthread.h>

enum { PINNED_UNIT = 2 * MIB };

const struct device *gpu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Guards the setting of `gpu`, and `spare`. */
static struct buffer {
    void *memory;
    size_t size;
} spare;

convoy_status device_open(const void *pointer, struct error *error) {
    pthread_mutex_lock(&lock);
    const void *table = gpu;
    convoy_status status = table ? CONVOY_OK : module_load("cuda", false, &table, error);
    if (status)
        error_set(error, status, "there is no GPU to use: %s", error->text);
    else
        status = ((const struct device *)table)->adopt(pointer, error);
    if (!status && !gpu)
        gpu = table;
    pthread_mutex_unlock(&lock);
    return status;
}

convoy_status device_check(const convoy_tensor *tensor, const char *what, struct error *error) {
    if (on_device(tensor) && device_open(tensor->count ? tensor->data : NULL, error))
        return fail(error, error->status, "%s is marked CONVOY_CUDA, but %s", what, error->text);
    return CONVOY_OK;
}

static struct buffer swap_spare(struct buffer buffer) {
    pthread_mutex_lock(&lock);
    struct buffer old = spare;
    spare = buffer;
    pthread_mutex_unlock(&lock);
    return old;
}

/* Sizes are rounded, because a snapshot's header grows by a digit now and then. */
void *device_take_pinned(size_t size) {
    struct buffer kept = swap_spare((struct buffer){0});
    if (kept.size == roundup(size, PINNED_UNIT))
        return kept.memory;
    gpu->release(kept.memory, true);
    return gpu->allocate(roundup(size, PINNED_UNIT), true);
}

void device_give_pinned(void *memory, size_t size) {
    struct buffer old = swap_spare((struct buffer){memory, memory ? roundup(size, PINNED_UNIT) : 0});
    if (old.memory)
        gpu->release(old.memory, true);
}

void device_trim(void) {
    device_give_pinned(NULL, 0);
}
