/* Device tensors over a back end for the host. A collective goes in segments: while one is on the network,
 * the one before it is copied to the GPU and the one after it from there.
 *
 * No copy is queued until the caller's stream has got to the collective, so draining ours is always quick. */
#include "base/alloc.h"
#include "base/clock.h"
#include "collectives/device/device.h"
#include "collectives/layer.h"
#include <stdlib.h>
#include <utlist.h>

enum { SEGMENT_BYTES = 4 * MIB, ALIGNMENT = 64, NAP_US = 20 };

/* A send or receive. It goes in one piece. */
struct parcel {
    struct collective *original, part;
    uint8_t *copy;
    bool submitted;
    struct parcel *next;
};

struct staged {
    struct layer layer;
    void *stream;
    uint8_t *pinned; /* Two segments for inputs, and two for outputs. */
    struct parcel *parcels;

    struct collective *whole, part;
    size_t input_blocks, output_blocks, block_bytes, segment_bytes;
    size_t segments, begun;
};

static void staged_submit(struct group *group, struct collective *collective) {
    struct staged *staged = (struct staged *)group;
    bool pairwise = collective_is_pairwise(collective);
    if (!collective->signature.on_device && !(pairwise && staged->parcels)) {
        group_submit(staged->layer.inner, collective);
    } else if (pairwise) {
        struct parcel *parcel = calloc(1, sizeof *parcel);
        group->out_of_memory |= !parcel;
        if (parcel) {
            parcel->original = collective;
            LL_APPEND(staged->parcels, parcel);
        }
    } else {
        uint32_t size = group->membership.size;
        staged->whole = collective;
        staged->input_blocks = collective->input_bytes ? collective_input_blocks(collective->kind, size) : 0;
        staged->output_blocks = collective_output_blocks(collective->kind, size);
        staged->block_bytes = collective->output_bytes / staged->output_blocks;
        staged->segment_bytes =
            SEGMENT_BYTES / MAX(staged->input_blocks, staged->output_blocks) / ALIGNMENT * ALIGNMENT;
        staged->segments = MAX(1, howmany(staged->block_bytes, staged->segment_bytes));
        staged->begun = 0;
    }
}

static uint8_t *buffer_of(const struct staged *staged, size_t segment, bool output) {
    return staged->pinned + (segment % 2 + (output ? 2 : 0)) * SEGMENT_BYTES;
}

/* A segment is this many bytes of every block. */
static size_t length_of(const struct staged *staged, size_t segment) {
    return MIN(staged->segment_bytes, staged->block_bytes - segment * staged->segment_bytes);
}

static void move_segment(const struct staged *staged, size_t segment, bool output) {
    size_t length = length_of(staged, segment);
    for (size_t block = 0; length && block < (output ? staged->output_blocks : staged->input_blocks);
         block++) {
        uint8_t *host = buffer_of(staged, segment, output) + block * length;
        size_t offset = block * staged->block_bytes + segment * staged->segment_bytes;
        gpu->copy(output ? staged->whole->output + offset : host,
                  output ? host : staged->whole->input + offset, length, staged->stream);
    }
    staged->whole->touched |= output;
}

static convoy_status next_segment(struct staged *staged, struct error *error) {
    size_t segment = staged->begun++;
    if (!staged->pinned && !(staged->pinned = gpu->allocate(4 * (size_t)SEGMENT_BYTES, true)))
        return fail(error, CONVOY_SYSTEM, "there is no pinned memory for staging");
    if (segment == 0)
        move_segment(staged, 0, false);
    if (segment == staged->segments)
        move_segment(staged, segment - 1, true);
    if (gpu->drain(staged->stream, error))
        return error->status;
    if (segment == staged->segments) {
        staged->whole->done = true;
        staged->whole = NULL;
        return CONVOY_OK;
    }
    if (segment > 0)
        move_segment(staged, segment - 1, true);
    if (segment + 1 < staged->segments)
        move_segment(staged, segment + 1, false);
    staged->part = *staged->whole;
    staged->part.input = buffer_of(staged, segment, false);
    staged->part.output = buffer_of(staged, segment, true);
    staged->part.input_bytes = staged->input_blocks * length_of(staged, segment);
    staged->part.output_bytes = staged->output_blocks * length_of(staged, segment);
    group_submit(staged->layer.inner, &staged->part);
    return CONVOY_PENDING;
}

static convoy_status advance_whole(struct staged *staged, uint64_t deadline_ms, struct error *error) {
    convoy_status status = staged->begun ? group_advance(staged->layer.inner, deadline_ms, error)
                                         : gpu->poll(staged->whole->ready, error);
    if (status == CONVOY_PENDING && !staged->begun)
        clock_sleep_us(NAP_US);
    if (status)
        return status;
    return !staged->begun || staged->part.done ? next_segment(staged, error) : CONVOY_PENDING;
}

static convoy_status post(struct staged *staged, struct parcel *parcel, struct error *error) {
    const struct collective *original = parcel->original;
    parcel->part = *original;
    if (original->signature.on_device) {
        convoy_status status = gpu->poll(original->ready, error);
        if (status)
            return status;
        parcel->copy = malloc(original->input_bytes + original->output_bytes + 1);
        if (!parcel->copy)
            return fail_memory(error);
        parcel->part.input = parcel->part.output = parcel->copy;
        gpu->copy(parcel->copy, original->input, original->input_bytes, staged->stream);
        if (gpu->drain(staged->stream, error))
            return error->status;
    }
    parcel->submitted = true;
    group_submit(staged->layer.inner, &parcel->part);
    return CONVOY_OK;
}

static void drop(struct staged *staged, struct parcel *parcel) {
    LL_DELETE(staged->parcels, parcel);
    free(parcel->copy);
    free(parcel);
}

static convoy_status advance_parcels(struct staged *staged, uint64_t deadline_ms, struct error *error) {
    convoy_status status = CONVOY_OK;
    for (struct parcel *parcel = staged->parcels; parcel && !status; parcel = parcel->next)
        status = parcel->submitted ? CONVOY_OK : post(staged, parcel, error);
    if (is_error(status))
        return status;
    if (status)
        clock_sleep_us(NAP_US);
    status = group_advance(staged->layer.inner, status ? 0 : deadline_ms, error);
    for (struct parcel *parcel = staged->parcels, *next = NULL; parcel && !status; parcel = next) {
        next = parcel->next;
        if (!parcel->part.done)
            continue;
        if (parcel->copy) {
            gpu->copy(parcel->original->output, parcel->copy, parcel->original->output_bytes, staged->stream);
            status = gpu->drain(staged->stream, error);
        }
        parcel->original->touched = parcel->original->done = true;
        drop(staged, parcel);
    }
    return status;
}

static convoy_status staged_advance(struct group *group, uint64_t deadline_ms, struct error *error) {
    struct staged *staged = (struct staged *)group;
    if (!staged->whole && !staged->parcels)
        return group_advance(staged->layer.inner, deadline_ms, error);
    if (!staged->stream)
        staged->stream = gpu->stream_create();
    convoy_status status = CONVOY_PENDING;
    do
        status = (staged->whole ? advance_whole : advance_parcels)(staged, deadline_ms, error);
    while (status == CONVOY_PENDING && !group_must_return(group, deadline_ms));
    return status;
}

static convoy_status staged_abort(struct group *group, struct error *error) {
    struct staged *staged = (struct staged *)group;
    return layer_abort(&staged->layer, staged->stream, error);
}

static void staged_close(struct group *group) {
    struct staged *staged = (struct staged *)group;
    while (staged->parcels)
        drop(staged, staged->parcels);
    if (staged->stream) {
        gpu->stream_destroy(staged->stream);
        gpu->release(staged->pinned, true);
    }
    layer_free(&staged->layer);
}

convoy_status staged_wrap(struct group **group, struct error *error) {
    static const struct group_methods methods = {staged_submit, staged_advance, staged_abort, staged_close};
    return layer_wrap(group, &methods, sizeof(struct staged), error);
}
