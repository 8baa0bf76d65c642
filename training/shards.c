/* Lays stages out over the ranks, and tracks each rank's part. */
#include "training/shards.h"

#include "checkpoint/export.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

convoy_status shards_refuse(const convoy_shards *shards, convoy_status status, const char *format, ...) {
    char text[TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    return convoy_fail(shards->manager, status, text);
}

struct stage *shards_find(convoy_shards *shards, uint32_t number) {
    if (is_error(outcome_of(shards)))
        return NULL;
    if (number >= MAX_STAGES || !shards->stages[number])
        shards_refuse(shards, CONVOY_INVALID, "this rank has not added a stage %u", number);
    return number < MAX_STAGES ? shards->stages[number] : NULL;
}

size_t convoy_shards_plan(const convoy_parameter *parameters, size_t count,
                          const convoy_shard_options *options, size_t *buckets) {
    size_t bytes = options && options->bucket_bytes ? options->bucket_bytes : 1000 * MIB;
    size_t limit = bytes / (options ? MAX(options->tensor_parallel, 1) : 1) / sizeof(float), bucket = 0;
    for (size_t i = 0, filled = 0; i < count; i++) {
        if (filled && filled + parameters[i].tensor.count > limit) {
            bucket++;
            filled = 0;
        }
        filled += parameters[i].tensor.count;
        buckets[i] = bucket;
    }
    return count ? bucket + 1 : 0;
}

convoy_status convoy_shards_create(convoy_manager *manager, const convoy_shard_options *options,
                                   convoy_shards **created) {
    convoy_shards *shards = *created = calloc(1, sizeof *shards);
    if (!shards)
        return convoy_fail(manager, CONVOY_SYSTEM, "out of memory");
    shards->manager = manager;
    if (options && (options->size < sizeof *options || !dtype_fits_f32(options->dtype)))
        return shards_refuse(shards, CONVOY_INVALID,
                             "shard options need their size, and a dtype of f32, f16 or bf16");
    uint32_t rank = 0, ranks = 1;
    convoy_get_rank(manager, &rank, &ranks);
    shards->options = options ? *options : (convoy_shard_options){0};
    shards->options.shards = shards->options.shards ? shards->options.shards : ranks;
    shards->self = rank % shards->options.shards;
    shards->first_rank = rank - shards->self;
    if (ranks % shards->options.shards)
        return shards_refuse(shards, CONVOY_INVALID,
                             "a replica of %u ranks cannot be split into groups of %u shards", ranks,
                             shards->options.shards);
    return CONVOY_OK;
}

void convoy_shards_destroy(convoy_shards *shards) {
    if (!shards)
        return;
    for (size_t number = 0; number < MAX_STAGES; number++) {
        struct stage *stage = shards->stages[number];
        if (!stage)
            continue;
        for (size_t i = 0; i < stage->count; i++)
            free(stage->members[i].name);
        for (size_t i = 0; i < stage->flat_count; i++)
            memory_free(&shards->place, stage->flats[i], stage->own_count * sizeof(float));
        void *parts[] = {stage->members,      stage->bounds,         stage->flats, stage->gather.items,
                         stage->weight_views, stage->gradient_views, stage};
        for (size_t i = 0; i < LENGTH(parts); i++)
            free(parts[i]);
    }
    pool_free(&shards->weights);
    pool_free(&shards->gradients);
    pool_free(&shards->inboxes);
    free(shards->scatter.items);
    free(shards);
}

static convoy_status check_parameter(convoy_shards *shards, const convoy_parameter *parameter,
                                     struct error *error) {
    convoy_tensor tensor = parameter->tensor;
    const char *name = parameter->name ? parameter->name : "";
    if (!shards->has_place)
        shards->place = shards->weights.place = shards->gradients.place = shards->inboxes.place = tensor;
    shards->has_place = true;
    if (tensor.dtype != CONVOY_F32 || tensor.memory != shards->place.memory ||
        tensor.stream != shards->place.stream)
        return fail(error, CONVOY_INVALID,
                    "\"%s\" must be f32, in the memory and on the stream of the other parameters", name);
    return tensor_check_form(&tensor, name, error) ? error->status : device_check(&tensor, name, error);
}

static bool lay_out(convoy_shards *shards, struct stage *stage, const convoy_parameter *parameters,
                    const size_t *buckets) {
    size_t total = 0;
    for (size_t i = 0; i < stage->count; i++) {
        stage->members[i] = (struct member){strdup(parameters[i].name ? parameters[i].name : ""),
                                            parameters[i].tensor, total};
        stage->bounds[buckets[i] + 1] = total += parameters[i].tensor.count;
        if (!stage->members[i].name)
            return false;
    }
    for (size_t i = 0; i < stage->count; i++) {
        struct member *member = &stage->members[i];
        struct span piece = piece_of(shards, stage, buckets[i], shards->self);
        size_t from = MAX(piece.start, member->start),
               to = MIN(piece.start + piece.count, member->start + member->tensor.count);
        member->own = (struct span){stage->own_count, to > from ? to - from : 0};
        stage->own_count += member->own.count;
        member->layout[0] = (int64_t)(to > from ? from - member->start : 0);
        for (uint32_t d = 0; d < MAX(member->tensor.dimensions, 1); d++)
            member->layout[1 + d] =
                (int64_t)(member->tensor.dimensions ? member->tensor.shape[d] : member->tensor.count);
    }
    size_t inbox = stage->own_count * (shards->options.shards - 1);
    shards->weights.bytes = MAX(shards->weights.bytes, total * dtype_size(shards->options.dtype));
    shards->gradients.bytes = MAX(shards->gradients.bytes, total * sizeof(float));
    shards->inboxes.bytes = MAX(shards->inboxes.bytes, inbox * sizeof(float));
    return true;
}

static float *add_flat(const convoy_shards *shards, struct stage *stage) {
    if (!array_reserve(&stage->flats, &stage->flat_capacity, stage->flat_count + 1, sizeof(float *)))
        return NULL;
    return stage->flats[stage->flat_count++] =
               memory_allocate(&shards->place, stage->own_count * sizeof(float));
}

/* Each piece goes with a note of where it belongs, for `convoy checkpoint export`. */
static convoy_status track_flat(const convoy_shards *shards, const struct stage *stage, const char *prefix,
                                const float *flat) {
    convoy_status status = CONVOY_OK;
    for (struct member *member = stage->members; !status && member < stage->members + stage->count;
         member++) {
        char name[2 * TENSOR_NAME_SIZE];
        convoy_tensor piece =
            memory_view(&shards->place, flat + member->own.start, member->own.count, CONVOY_F32);
        snprintf(name, sizeof name, "%s%s%s", prefix, *prefix ? "/" : "", member->name);
        convoy_track(shards->manager, name, &piece);
        strncat(name, SHARD_SUFFIX, sizeof name - strlen(name) - 1);
        status =
            convoy_track(shards->manager, name,
                         &(convoy_tensor){member->layout, 1 + MAX(member->tensor.dimensions, 1), CONVOY_I64});
    }
    return status;
}

static bool fill_stage(convoy_shards *shards, struct stage *stage, const convoy_parameter *parameters,
                       size_t count) {
    size_t *buckets = calloc(count + 1, sizeof *buckets);
    *stage = (struct stage){.members = calloc(count + 1, sizeof *stage->members),
                            .bounds = calloc(count + 1, sizeof *stage->bounds),
                            .weight_views = calloc(count + 1, sizeof(void *)),
                            .gradient_views = calloc(count + 1, sizeof(float *))};
    bool whole = buckets && stage->members && stage->bounds && stage->weight_views && stage->gradient_views;
    if (whole) {
        stage->count = count;
        stage->bucket_count = convoy_shards_plan(parameters, count, &shards->options, buckets);
        whole = lay_out(shards, stage, parameters, buckets);
    }
    free(buckets);
    while (whole && stage->flat_count < FLAT_OWN)
        whole = add_flat(shards, stage);
    for (const struct member *member = stage->members; whole && member < stage->members + count; member++)
        if (member->tensor.data)
            memory_copy(&shards->place, stage->flats[FLAT_WEIGHTS] + member->own.start,
                        (float *)member->tensor.data + member->layout[0], member->own.count * sizeof(float));
    return whole;
}

convoy_status convoy_shards_add(convoy_shards *shards, uint32_t number, const convoy_parameter *parameters,
                                size_t count, convoy_shard *shard) {
    if (is_error(outcome_of(shards)))
        return outcome_of(shards);
    if (number >= MAX_STAGES || shards->stages[number] || shards->weights.buffers || (count && !parameters))
        return shards_refuse(shards, CONVOY_INVALID,
                             "stage %u must be below %d, and be added once, before the first step", number,
                             MAX_STAGES);
    struct error error;
    for (size_t i = 0; i < count; i++)
        if (check_parameter(shards, &parameters[i], &error))
            return refuse_if(shards->manager, error.status, &error);
    shards->stage_limit = MAX(shards->stage_limit, number + 1);
    struct stage *stage = shards->stages[number] = malloc(sizeof *stage);
    if (!stage || !fill_stage(shards, stage, parameters, count))
        return shards_refuse(shards, CONVOY_SYSTEM, "there is no memory for stage %u", number);
    *shard =
        (convoy_shard){memory_view(&shards->place, stage->flats[FLAT_WEIGHTS], stage->own_count, CONVOY_F32),
                       memory_view(&shards->place, stage->flats[FLAT_MEAN], stage->own_count, CONVOY_F32)};
    return track_flat(shards, stage, "", stage->flats[FLAT_WEIGHTS]);
}

convoy_status convoy_shards_add_state(convoy_shards *shards, uint32_t number, const char *name,
                                      convoy_tensor *state) {
    struct stage *stage = shards_find(shards, number);
    if (!stage)
        return outcome_of(shards);
    float *flat = add_flat(shards, stage);
    if (!flat)
        return shards_refuse(shards, CONVOY_SYSTEM, "there is no memory for stage %u", number);
    *state = memory_view(&shards->place, flat, stage->own_count, CONVOY_F32);
    return track_flat(shards, stage, name ? name : "", flat);
}
