#include "base/alloc.h"
#include "collectives/device/memory.h"
#include "training/refuse.h"
#include <convoy/convoy.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

struct parameter {
    convoy_tensor tensor;
    size_t start; /* In the flat buffers, where the parameters lie fragment by fragment. */
};

struct convoy_diloco {
    convoy_manager *manager;
    convoy_diloco_options options;
    uint32_t period;
    struct parameter *parameters;
    size_t count, total, widest;
    size_t *bounds; /* Of the fragments. */
    convoy_tensor place;
    float *global, *velocity, *residual; /* Of `total` elements. */
    float *change, *mean;                /* Of `widest`. */

    bool started, in_step;
    convoy_step step;
    uint32_t taken; /* Inner steps since the last sync. A joiner takes it over with the weights. */
    uint64_t *batches;
    size_t batch_capacity;
};

static convoy_status check_options(convoy_diloco_options *options, struct error *error) {
    options->fragments = MAX(options->fragments, 1);
    options->bucket_bytes = options->bucket_bytes ? options->bucket_bytes : 1024 * MIB;
    if (!options->sync_every || options->sync_every % options->fragments)
        return fail(error, CONVOY_INVALID, "sync_every (%u) must be a positive multiple of fragments (%u)",
                    options->sync_every, options->fragments);
    if (options->sync_delay >= options->sync_every / options->fragments)
        return fail(error, CONVOY_INVALID, "sync_delay (%u) must be below sync_every / fragments (%u)",
                    options->sync_delay, options->sync_every / options->fragments);
    if (!(options->mix >= 0 && options->mix <= 1 && options->outer_momentum >= 0 &&
          options->outer_momentum < 1 && options->outer_rate >= 0 && isfinite(options->outer_rate)))
        return fail(error, CONVOY_INVALID,
                    "mix (%g) must be from 0 to 1, outer_momentum (%g) from 0 to below 1, and outer_rate "
                    "(%g) positive",
                    options->mix, options->outer_momentum, options->outer_rate);
    if ((unsigned)options->outer > CONVOY_OUTER_AVERAGE || (options->outer && options->outer_momentum > 0) ||
        (options->outer == CONVOY_OUTER_AVERAGE && options->outer_rate > 0))
        return fail(error, CONVOY_INVALID,
                    "the outer optimizer %d is unknown, or has no such rate or momentum",
                    (int)options->outer);
    if (options->error_feedback && !options->compression)
        return fail(error, CONVOY_INVALID, "error_feedback needs compression");
    options->outer_rate = options->outer == CONVOY_OUTER_AVERAGE ? 1
                          : options->outer_rate > 0              ? options->outer_rate
                                                                 : 0.7F;
    options->outer_momentum = options->outer_momentum > 0 ? options->outer_momentum : 0.9F;
    return CONVOY_OK;
}

static convoy_status take_parameters(convoy_diloco *diloco, const convoy_parameter *given,
                                     struct error *error) {
    const uint32_t *fragment_of = diloco->options.fragment_of;
    for (size_t i = 0; i < diloco->count; i++) {
        const convoy_tensor *tensor = &given[i].tensor;
        if (convoy_track_local(diloco->manager, given[i].name, tensor))
            return fail(error, CONVOY_INVALID, "a parameter cannot be tracked");
        if (!dtype_fits_f32(tensor->dtype) || tensor->memory != given->tensor.memory ||
            tensor->stream != given->tensor.stream)
            return fail(error, CONVOY_INVALID,
                        "\"%s\" must be f32, f16 or bf16, in the memory and on the stream of \"%s\"",
                        given[i].name, given->name);
        if (fragment_of && fragment_of[i] >= diloco->options.fragments)
            return fail(error, CONVOY_INVALID, "\"%s\" is put in fragment %u, but there are %u",
                        given[i].name, fragment_of[i], diloco->options.fragments);
        size_t *filled = &diloco->bounds[1 + (fragment_of ? fragment_of[i] : 0)];
        diloco->parameters[i] = (struct parameter){*tensor, *filled};
        *filled += tensor->count;
        diloco->total += tensor->count;
    }
    return CONVOY_OK;
}

static convoy_status lay_out(convoy_diloco *diloco, struct error *error) {
    const convoy_diloco_options *options = &diloco->options;
    size_t *bounds = diloco->bounds;
    for (uint32_t i = 1; i <= options->fragments; i++) {
        bounds[i] = options->fragment_of ? bounds[i - 1] + bounds[i]
                                         : (size_t)((wide_integer)diloco->total * i / options->fragments);
        diloco->widest = MAX(diloco->widest, bounds[i] - bounds[i - 1]);
        if (bounds[i] == bounds[i - 1])
            return fail(error, CONVOY_INVALID, "fragment %u of %u is empty", i - 1, options->fragments);
    }
    for (size_t i = 0; options->fragment_of && i < diloco->count; i++)
        diloco->parameters[i].start += bounds[options->fragment_of[i]];
    size_t all = diloco->total * sizeof(float), one = diloco->widest * sizeof(float);
    const convoy_tensor *place = &diloco->place;
    if (!(diloco->global = memory_allocate(place, all)) || !(diloco->change = memory_allocate(place, one)) ||
        !(diloco->mean = memory_allocate(place, one)) ||
        (!options->outer && !(diloco->velocity = memory_allocate(place, all))) ||
        (options->error_feedback && !(diloco->residual = memory_allocate(place, all))))
        return fail_memory(error);
    return CONVOY_OK;
}

static convoy_status track_copy(const convoy_diloco *diloco, const char *prefix, float *flat,
                                const convoy_parameter *given, struct error *error) {
    for (size_t i = 0; flat && i < diloco->count; i++) {
        char name[2048];
        convoy_tensor copy = given[i].tensor;
        copy.data = flat + diloco->parameters[i].start;
        copy.dtype = CONVOY_F32;
        snprintf(name, sizeof name, "%s/%s", prefix, given[i].name);
        if (convoy_track(diloco->manager, name, &copy))
            return fail(error, CONVOY_INVALID, "a parameter cannot be tracked");
    }
    return CONVOY_OK;
}

static convoy_status set_up(convoy_diloco *diloco, const convoy_parameter *parameters,
                            const convoy_diloco_options *options, struct error *error) {
    if (!parameters || !diloco->count || !options || options->size < sizeof *options)
        return fail(error, CONVOY_INVALID,
                    "DiLoCo needs parameters, and options whose size is sizeof(convoy_diloco_options)");
    diloco->options = *options;
    diloco->place = parameters->tensor;
    if (check_options(&diloco->options, error))
        return error->status;
    diloco->period = options->sync_every / diloco->options.fragments;
    diloco->parameters = calloc(diloco->count, sizeof *diloco->parameters);
    diloco->bounds = calloc(diloco->options.fragments + (size_t)1, sizeof *diloco->bounds);
    if (!diloco->parameters || !diloco->bounds)
        return fail_memory(error);
    bool failed = take_parameters(diloco, parameters, error) || lay_out(diloco, error) ||
                  track_copy(diloco, "global", diloco->global, parameters, error) ||
                  track_copy(diloco, "outer_momentum", diloco->velocity, parameters, error);
    if (!failed)
        convoy_track_local(diloco->manager, "inner_steps", &(convoy_tensor){&diloco->taken, 1, CONVOY_I32});
    return failed ? error->status : CONVOY_OK;
}

convoy_status convoy_diloco_create(convoy_manager *manager, const convoy_parameter *parameters, size_t count,
                                   const convoy_diloco_options *options, convoy_diloco **created) {
    struct error error;
    convoy_diloco *diloco = *created = calloc(1, sizeof *diloco);
    if (diloco)
        *diloco = (convoy_diloco){manager, .count = count};
    return refuse_if(manager, diloco ? set_up(diloco, parameters, options, &error) : fail_memory(&error),
                     &error);
}

void convoy_diloco_destroy(convoy_diloco *diloco) {
    if (!diloco)
        return;
    float *buffers[] = {diloco->global, diloco->velocity, diloco->residual, diloco->change, diloco->mean};
    for (size_t i = 0; i < LENGTH(buffers); i++)
        memory_free(&diloco->place, buffers[i], (i < 3 ? diloco->total : diloco->widest) * sizeof(float));
    free(diloco->parameters);
    free(diloco->bounds);
    free(diloco->batches);
    free(diloco);
}

/* On the flat elements from `first` to `end`, at which `change` begins. */
static void move(const convoy_diloco *diloco, enum outer_move kind, size_t first, size_t end, float *change) {
    const convoy_diloco_options *options = &diloco->options;
    for (const struct parameter *each = diloco->parameters; each < diloco->parameters + diloco->count;
         each++) {
        size_t from = MAX(first, each->start), to = MIN(end, each->start + each->tensor.count);
        if (from >= to)
            continue;
        struct outer work = {kind,
                             each->tensor.dtype,
                             options->outer_rate,
                             options->outer_momentum,
                             options->mix,
                             to - from,
                             (char *)each->tensor.data +
                                 (from - each->start) * dtype_size(each->tensor.dtype),
                             diloco->global + from,
                             change ? change + (from - first) : NULL,
                             diloco->velocity ? diloco->velocity + from : NULL};
        memory_run(&diloco->place, KERNEL_outer, &work, work.count);
    }
}

static const size_t *bounds_now(const convoy_diloco *diloco) {
    return &diloco->bounds[diloco->step.index % diloco->options.fragments];
}

/* Out of place, so that the loss of a replica does not cost the others their inner steps. */
static void prepare(const convoy_diloco *diloco) {
    size_t first = bounds_now(diloco)[0], count = bounds_now(diloco)[1] - first;
    size_t bucket = howmany(MIN(diloco->options.bucket_bytes, count * sizeof(float)), sizeof(float));
    move(diloco, OUTER_DIFFERENCE, first, first + count, diloco->change);
    convoy_set_weight(diloco->manager, 1);
    for (size_t at = 0; at < count; at += bucket) {
        convoy_tensor change = memory_view(&diloco->place, diloco->change + at, MIN(bucket, count - at),
                                           CONVOY_F32),
                      mean = change, residual = change;
        mean.data = diloco->mean + at;
        residual.data = diloco->residual ? diloco->residual + first + at : NULL;
        convoy_issue(diloco->manager,
                     &(convoy_collective){CONVOY_ALLREDUCE, .input = &change, &mean, CONVOY_MEAN,
                                          .compression = diloco->options.compression,
                                          residual.data ? &residual : NULL},
                     NULL);
    }
}

static void perform(convoy_diloco *diloco) {
    diloco->in_step = false;
    if (convoy_commit(diloco->manager) != CONVOY_OK)
        return;
    move(diloco, OUTER_UPDATE, bounds_now(diloco)[0], bounds_now(diloco)[1], diloco->mean);
    diloco->taken = 0;
}

/* A sync that was voted down gives up the inner steps before it. One that was only cut short, for want of a
 * quorum say, keeps them and is tried again at once. */
static void give_up_if_refused(convoy_diloco *diloco) {
    if (!diloco->taken || !diloco->step.was_refused)
        return;
    if (diloco->options.outer != CONVOY_OUTER_AVERAGE)
        move(diloco, OUTER_RESET, bounds_now(diloco)[0], bounds_now(diloco)[1], NULL);
    diloco->taken = 0;
}

static convoy_status begin_step(convoy_diloco *diloco) {
    if (!diloco->started)
        move(diloco, OUTER_ADOPT, 0, diloco->total, NULL);
    diloco->started = true;
    convoy_status status = convoy_next_step(diloco->manager, &diloco->step);
    if (status == CONVOY_FINISHED)
        move(diloco, OUTER_RESET, 0, diloco->total, NULL);
    diloco->in_step = !status;
    struct error error;
    if (!status &&
        !array_reserve(&diloco->batches, &diloco->batch_capacity, diloco->step.batch_count, sizeof(uint64_t)))
        return refuse_if(diloco->manager, fail_memory(&error), &error);
    return status;
}

/* Each of the manager's batches stands for one in each inner step. */
static uint64_t inner_batch(const convoy_diloco *diloco, uint64_t batch, uint64_t inner) {
    return batch * diloco->period + inner;
}

convoy_status convoy_diloco_next(convoy_diloco *diloco, convoy_inner_step *step) {
    if (!diloco)
        return CONVOY_SYSTEM;
    convoy_status status = convoy_outcome(diloco->manager);
    if (is_error(status) && !diloco->in_step)
        return status;
    convoy_note_progress(diloco->manager);
    if (diloco->in_step && diloco->taken == diloco->period - diloco->options.sync_delay)
        prepare(diloco);
    if (diloco->in_step && (diloco->taken == diloco->period || status))
        perform(diloco);
    while (!diloco->in_step) {
        if ((status = begin_step(diloco)))
            return status;
        give_up_if_refused(diloco);
        if (!diloco->step.batch_count || diloco->taken) {
            prepare(diloco);
            perform(diloco);
        }
    }
    for (size_t i = 0; i < diloco->step.batch_count; i++)
        diloco->batches[i] = inner_batch(diloco, diloco->step.batches[i], diloco->taken);
    *step = (convoy_inner_step){diloco->step.index * diloco->period + diloco->taken++, diloco->batches,
                                diloco->step.batch_count, diloco->step.is_leader};
    return CONVOY_OK;
}

size_t convoy_diloco_look_ahead(convoy_diloco *diloco, uint64_t *batches, size_t capacity) {
    size_t share = diloco && diloco->in_step ? diloco->step.batch_count : 0, count = 0;
    if (!share)
        return 0;
    uint64_t *later = calloc(capacity + share, sizeof *later);
    size_t steps = 1 + (later ? convoy_look_ahead(diloco->manager, later, capacity + share) / share : 0);
    for (uint64_t inner = diloco->taken; inner / diloco->period < steps && count < capacity; inner++)
        for (size_t i = 0; i < share && count < capacity; i++) {
            size_t ahead = inner / diloco->period;
            batches[count++] =
                inner_batch(diloco, ahead ? later[(ahead - 1) * share + i] : diloco->step.batches[i],
                            inner % diloco->period);
        }
    free(later);
    return count;
}

const float *convoy_diloco_global(const convoy_diloco *diloco, size_t parameter) {
    return diloco && diloco->global && parameter < diloco->count
               ? diloco->global + diloco->parameters[parameter].start
               : NULL;
}
