#include "checkpoint/digest.h"

#include "base/alloc.h"
#include "base/hash.h"
#include "base/team.h"
#include "base/tensor.h"
#include "collectives/device/device.h"
#include <stdatomic.h>
#include <string.h>

enum { PIECE_BYTES = 1 * MIB, PIECES_PER_TURN = 8, DIGEST_BYTES_PER_THREAD = 512 };

/* The digest is the sum of the pieces' hashes, each seeded with its tensor's name and its place there. */
struct digestion {
    const convoy_parameter *tensors;
    _Atomic uint64_t sum;
};

static uint64_t seed_of(const convoy_parameter *entry, size_t offset) {
    return hash_bytes(entry->name, strlen(entry->name), offset);
}

static size_t host_pieces(const convoy_tensor *tensor) {
    return on_device(tensor) ? 0 : MAX(1, howmany(tensor_bytes(tensor), PIECE_BYTES));
}

static convoy_status hash_pieces(struct team *team, void *context, struct error *error) {
    (void)error;
    struct digestion *digestion = context;
    const convoy_parameter *entry = digestion->tensors;
    uint64_t sum = 0;
    for (size_t passed = 0, piece, end; team_take(team, &piece, &end);)
        for (; piece < end; piece++) {
            while (passed + host_pieces(&entry->tensor) <= piece)
                passed += host_pieces(&entry++->tensor);
            size_t offset = (piece - passed) * PIECE_BYTES, left = tensor_bytes(&entry->tensor) - offset;
            const char *bytes = left ? (const char *)entry->tensor.data + offset : "";
            sum += hash_bytes(bytes, MIN(left, PIECE_BYTES), seed_of(entry, offset));
        }
    atomic_fetch_add(&digestion->sum, sum);
    return CONVOY_OK;
}

/* The part of the sum that the GPU computes. It starts from zeros. */
struct device_hash {
    unsigned long long *sums;
    void *stream;
};

static convoy_status device_hash_add(struct device_hash *hash, const convoy_tensor *tensor, uint64_t seed,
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

static convoy_status device_hash_finish(struct device_hash *hash, uint64_t *total, struct error *error) {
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

convoy_status tensors_digest(const convoy_parameter *tensors, size_t count, uint64_t *digest,
                             struct error *error) {
    struct digestion digestion = {tensors};
    struct team_task task = {.pieces_per_turn = PIECES_PER_TURN, .work = hash_pieces, .context = &digestion};
    struct device_hash on_gpu = {0};
    convoy_status status = CONVOY_OK;
    for (size_t i = 0; !status && i < count; i++) {
        const convoy_tensor *tensor = &tensors[i].tensor;
        task.pieces += host_pieces(tensor);
        if (on_device(tensor))
            status = device_hash_add(&on_gpu, tensor, seed_of(&tensors[i], 0), error);
        else
            task.bytes += tensor_bytes(tensor);
    }
    if (!status)
        status = team_run(&task, error);
    *digest = atomic_load(&digestion.sum);
    return device_hash_finish(&on_gpu, digest, error) ? error->status : status;
}
