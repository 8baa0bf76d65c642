#include "base/alloc.h"
#include "collectives/device/memory.h"
#include <convoy/convoy.h>
#include <stdlib.h>

enum { USUAL_BUCKET_BYTES = 4 * MIB, ALIGNMENT = 64, GRADIENT_ALIGNMENT = 16 };

/* Offsets are the same into the packed inputs and into the means. */
struct bucket {
    convoy_dtype dtype;
    size_t offset, bytes;
    size_t size, missing; /* Gradients. */
    const void *input;
    float *residual;
};

struct gradient {
    struct bucket *bucket;
    size_t offset, bytes; /* Within the bucket. */
    bool added;
};

struct convoy_buckets {
    bool in_place;
    convoy_compression compression;
    convoy_tensor place; /* Only its memory and stream. */
    struct gradient *gradients;
    size_t gradient_count;
    struct bucket *buckets, **order;
    size_t count, issued;
    uint8_t *used_here, *used;
    /* The parts of `packed` that belong to gradients that travel alone are never written, and so are zero. */
    uint8_t *packed, *means;
    size_t bytes;
};

static void close_bucket(convoy_buckets *buckets, struct bucket **open) {
    if (!*open)
        return;
    (*open)->offset = buckets->bytes;
    buckets->bytes += roundup((*open)->bytes, ALIGNMENT);
    buckets->order[buckets->count++] = *open;
    *open = NULL;
}

/* A backward pass reaches the last gradients first, and a bucket takes its place in the order when it is
 * full. */
static void plan(convoy_buckets *buckets, const convoy_tensor *tensors, size_t limit) {
    struct bucket *packing[DTYPE_COUNT] = {0}, *fresh = buckets->buckets;
    for (size_t i = buckets->gradient_count; i-- > 0;) {
        size_t bytes = tensor_bytes(&tensors[i]);
        struct bucket *alone = NULL, **open = bytes >= limit / 4 ? &alone : &packing[tensors[i].dtype];
        if (*open && (*open)->bytes + bytes > limit)
            close_bucket(buckets, open);
        if (!*open) {
            *open = fresh++;
            (*open)->dtype = tensors[i].dtype;
        }
        /* Vector kernels in the caller's optimizer may want each mean aligned. */
        size_t offset = roundup((*open)->bytes, GRADIENT_ALIGNMENT);
        buckets->gradients[i] = (struct gradient){*open, offset, bytes};
        (*open)->bytes = offset + bytes;
        (*open)->size++;
        close_bucket(buckets, &alone);
    }
    for (size_t dtype = 0; dtype < DTYPE_COUNT; dtype++)
        close_bucket(buckets, &packing[dtype]);
}

static size_t count_of(const struct bucket *bucket) {
    return bucket->bytes / dtype_size(bucket->dtype);
}

static bool add_residuals(convoy_buckets *buckets) {
    for (struct bucket *bucket = buckets->buckets; bucket < buckets->buckets + buckets->count; bucket++)
        if (dtype_fits_f32(bucket->dtype) &&
            !(bucket->residual = memory_allocate(&buckets->place, count_of(bucket) * sizeof(float))))
            return false;
    return true;
}

convoy_status convoy_buckets_create(const convoy_tensor *gradients, size_t count,
                                    const convoy_bucket_options *options, convoy_buckets **created) {
    *created = NULL;
    if ((count && !gradients) ||
        (options && (options->size < sizeof *options || (options->error_feedback && !options->compression))))
        return CONVOY_INVALID;
    for (size_t i = 0, total = 0; i < count; total += gradients[i++].count)
        if ((unsigned)gradients[i].dtype >= DTYPE_COUNT || gradients[i].count > MAX_ELEMENTS - total ||
            gradients[i].memory != gradients->memory)
            return CONVOY_INVALID;
    struct error error;
    if (count && on_device(gradients) && device_open(gradients->data, &error))
        return error.status;
    convoy_buckets *buckets = calloc(1, sizeof *buckets);
    if (!buckets)
        return CONVOY_SYSTEM;
    *buckets = (convoy_buckets){.in_place = options && options->in_place,
                                .compression = options ? options->compression : CONVOY_COMPRESS_NONE,
                                .place = count ? *gradients : (convoy_tensor){0},
                                .gradients = calloc(count + 1, sizeof(struct gradient)),
                                .gradient_count = count,
                                .buckets = calloc(count + 1, sizeof(struct bucket)),
                                .order = calloc(count + 1, sizeof(struct bucket *)),
                                .used_here = calloc(count + 1, 1),
                                .used = calloc(count + 1, 1),
                                .bytes = ALIGNMENT};
    if (buckets->gradients && buckets->buckets && buckets->order && buckets->used_here && buckets->used) {
        plan(buckets, gradients,
             options && options->bucket_bytes ? options->bucket_bytes : USUAL_BUCKET_BYTES);
        buckets->means = memory_allocate(&buckets->place, buckets->bytes);
        buckets->packed =
            buckets->in_place ? buckets->means : memory_allocate(&buckets->place, buckets->bytes);
    }
    if (!buckets->means || !buckets->packed ||
        (options && options->error_feedback && !add_residuals(buckets))) {
        convoy_buckets_destroy(buckets);
        return CONVOY_SYSTEM;
    }
    convoy_buckets_begin(buckets);
    *created = buckets;
    return CONVOY_OK;
}

void convoy_buckets_destroy(convoy_buckets *buckets) {
    if (!buckets)
        return;
    for (size_t i = 0; i < buckets->count; i++)
        memory_free(&buckets->place, buckets->buckets[i].residual,
                    count_of(&buckets->buckets[i]) * sizeof(float));
    if (!buckets->in_place)
        memory_free(&buckets->place, buckets->packed, buckets->bytes);
    memory_free(&buckets->place, buckets->means, buckets->bytes);
    free(buckets->gradients);
    free(buckets->buckets);
    free(buckets->order);
    free(buckets->used_here);
    free(buckets->used);
    free(buckets);
}

size_t convoy_buckets_count(const convoy_buckets *buckets) {
    return buckets->count;
}

void convoy_buckets_begin(convoy_buckets *buckets) {
    buckets->issued = 0;
    for (size_t i = 0; i < buckets->gradient_count; i++)
        buckets->gradients[i].added = false;
    for (struct bucket *bucket = buckets->buckets; bucket < buckets->buckets + buckets->count; bucket++) {
        bucket->missing = bucket->size;
        bucket->input = buckets->packed + bucket->offset;
    }
    if (buckets->in_place)
        memory_zero(&buckets->place, buckets->means, buckets->bytes);
}

static void take(convoy_buckets *buckets, size_t index, const void *data) {
    struct gradient *gradient = &buckets->gradients[index];
    struct bucket *bucket = gradient->bucket;
    uint8_t *place = buckets->packed + bucket->offset + gradient->offset;
    gradient->added = true;
    buckets->used_here[index] = data != NULL;
    bucket->missing--;
    if (bucket->size == 1 && !buckets->in_place)
        bucket->input = data ? data : place;
    else if (!data)
        memory_zero(&buckets->place, place, gradient->bytes);
    else if (data != place)
        memory_copy(&buckets->place, place, data, gradient->bytes);
}

static convoy_status issue_full_buckets(convoy_buckets *buckets, convoy_manager *manager) {
    convoy_status status = CONVOY_OK;
    while (!status && buckets->issued < buckets->count && !buckets->order[buckets->issued]->missing) {
        const struct bucket *bucket = buckets->order[buckets->issued++];
        size_t count = count_of(bucket);
        convoy_tensor input = memory_view(&buckets->place, bucket->input, count, bucket->dtype);
        convoy_tensor mean =
            memory_view(&buckets->place, buckets->means + bucket->offset, count, bucket->dtype);
        convoy_tensor residual = memory_view(&buckets->place, bucket->residual, count, CONVOY_F32);
        status = convoy_issue(manager,
                              &(convoy_collective){CONVOY_ALLREDUCE, .input = &input, &mean, CONVOY_MEAN,
                                                   .compression = dtype_fits_f32(bucket->dtype)
                                                                      ? buckets->compression
                                                                      : CONVOY_COMPRESS_NONE,
                                                   bucket->residual ? &residual : NULL},
                              NULL);
    }
    return status;
}

convoy_status convoy_buckets_add(convoy_buckets *buckets, convoy_manager *manager, size_t index,
                                 const void *data) {
    if (index >= buckets->gradient_count || buckets->gradients[index].added) {
        convoy_veto(manager, "a gradient was added twice, or does not exist");
        return CONVOY_INVALID;
    }
    take(buckets, index, data);
    return issue_full_buckets(buckets, manager);
}

convoy_status convoy_buckets_finish(convoy_buckets *buckets, convoy_manager *manager,
                                    const void *const *data) {
    for (size_t i = 0; i < buckets->gradient_count; i++)
        if (!buckets->gradients[i].added)
            take(buckets, i, data ? data[i] : NULL);
    convoy_status status = issue_full_buckets(buckets, manager);
    size_t count = buckets->gradient_count;
    return status ? status
                  : convoy_allreduce(manager, &(convoy_tensor){buckets->used_here, count, CONVOY_U8},
                                     &(convoy_tensor){buckets->used, count, CONVOY_U8}, CONVOY_MAX, NULL);
}

void *convoy_buckets_mean(const convoy_buckets *buckets, size_t index) {
    const struct gradient *gradient = index < buckets->gradient_count ? &buckets->gradients[index] : NULL;
    return gradient ? buckets->means + gradient->bucket->offset + gradient->offset : NULL;
}

const uint8_t *convoy_buckets_used(const convoy_buckets *buckets) {
    return buckets->used;
}
