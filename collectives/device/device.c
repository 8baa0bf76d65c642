#include "collectives/device/device.h"

#include "base/alloc.h"
#include "collectives/module.h"
#include <pthread.h>

enum { DIGEST_BYTES_PER_THREAD = 512, PINNED_UNIT = 2 * MIB };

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

convoy_status device_hash_add(struct device_hash *hash, const convoy_tensor *tensor, uint64_t seed,
                              struct error *error) {
    if (!hash->sums) {
        hash->sums = gpu->allocate(DIGEST_SUMS * sizeof *hash->sums, false);
        if (!hash->sums)
            return fail(error, CONVOY_SYSTEM, "the GPU is out of memory");
        hash->stream = gpu->stream_create();
        gpu->zero(hash->sums, DIGEST_SUMS * sizeof *hash->sums, hash->stream);
    }
    struct digest work = {tensor->data, tensor_bytes(tensor), seed, hash->sums};
    gpu->launch(KERNEL_digest, &work, howmany(work.size, DIGEST_BYTES_PER_THREAD), hash->stream);
    return CONVOY_OK;
}

convoy_status device_hash_finish(struct device_hash *hash, uint64_t *total, struct error *error) {
    if (!hash->sums)
        return CONVOY_OK;
    unsigned long long sums[DIGEST_SUMS] = {0};
    gpu->copy(sums, hash->sums, sizeof sums, hash->stream);
    convoy_status status = gpu->drain(hash->stream, error);
    for (size_t i = 0; i < DIGEST_SUMS; i++)
        *total += sums[i];
    gpu->stream_destroy(hash->stream);
    gpu->release(hash->sums, false);
    return status;
}
