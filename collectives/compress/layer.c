/* The compressed all-reduce, over any back end. Each segment is encoded and exchanged, summed by the member
 * that owns each part, encoded again and gathered. Everybody decodes those same bytes, the owner too.
 *
 * It goes in turns, and in each the network carries one segment while the codec works on its neighbours:
 *
 *     exchange k, while reducing k - 1 and decoding k - 2
 *     gather k - 1, while encoding k + 1 */
#include "collectives/layer.h"
#include "base/alloc.h"
#include "base/clock.h"
#include "collectives/device/memory.h"
#include "collectives/reduce.h"

enum {
    BUFFER_BYTES = 4 * MIB,
    BUFFERS = 5, /* One to send, and two each for what is received and for results. */
    /* What the first and last segments compute overlaps nothing, but each segment costs two round trips. */
    SEGMENTS_WANTED = 16,
    LEAST_SEGMENT_BLOCKS = 1024,
    SLICE_BLOCKS = 512, /* Between looks at the network. */
    NAP_US = 20,
};

struct compressor {
    struct layer layer;
    uint8_t *buffers[2]; /* By memory. */
    void *stream, *ready, *finished;

    struct collective *whole, part;
    size_t blocks, segments; /* Blocks for each member, in all but the last segment. */
    size_t turn;
    struct codec tasks[2];
    size_t task_count;
};

static void compressor_submit(struct group *group, struct collective *collective) {
    struct compressor *compressor = (struct compressor *)group;
    if (!collective->signature.compression) {
        group_submit(compressor->layer.inner, collective);
        return;
    }
    size_t members = group->membership.size,
           blocks = MAX(1, howmany(collective->signature.count, CODEC_BLOCK));
    size_t most = (BUFFER_BYTES / members - 2 * (size_t)CODEC_HEADER_BYTES) /
                  codec_block_bytes(collective->signature.compression);
    compressor->whole = collective;
    compressor->blocks =
        MIN(most, howmany(MAX(howmany(blocks, SEGMENTS_WANTED), LEAST_SEGMENT_BLOCKS), members));
    compressor->segments = howmany(blocks, compressor->blocks * members);
    compressor->turn = 0;
}

static struct codec describe(const struct compressor *compressor, enum codec_stage stage, size_t segment) {
    const struct collective *whole = compressor->whole;
    const struct signature *signature = &whole->signature;
    const struct membership *membership = &compressor->layer.base.membership;
    size_t start = segment * compressor->blocks * membership->size * CODEC_BLOCK,
           count = signature->count - start;
    size_t blocks = MIN(compressor->blocks, MAX(1, howmany(count, membership->size * (size_t)CODEC_BLOCK)));
    size_t offset = start * dtype_size(signature->dtype);
    uint8_t *buffers = compressor->buffers[signature->on_device];
    return (struct codec){stage,
                          signature->compression,
                          signature->dtype,
                          signature->reduction,
                          membership->self,
                          membership->size,
                          whole->weight,
                          blocks,
                          CODEC_HEADER_BYTES +
                              roundup(blocks * codec_block_bytes(signature->compression), CODEC_HEADER_BYTES),
                          .items = stage == CODEC_REDUCE ? blocks : blocks * membership->size,
                          count,
                          whole->input + offset,
                          whole->output + offset,
                          whole->residual ? whole->residual + start : NULL,
                          whole->residual ? whole->next_residual + start : NULL,
                          buffers,
                          buffers + (1 + segment % 2) * BUFFER_BYTES,
                          buffers + (3 + segment % 2) * BUFFER_BYTES};
}

/* Segments before the first wrap around, and so are past the last. */
static void add_task(struct compressor *compressor, enum codec_stage stage, size_t segment) {
    if (segment >= compressor->segments)
        return;
    struct codec work = describe(compressor, stage, segment);
    compressor->whole->touched |= stage == CODEC_DECODE;
    if (compressor->whole->signature.on_device)
        gpu->launch(KERNEL_codec, &work, work.items, compressor->stream);
    else
        compressor->tasks[compressor->task_count++] = work;
}

static void start_transfer(struct compressor *compressor, bool gathers, size_t segment) {
    compressor->part.done = true;
    if (segment >= compressor->segments)
        return;
    struct codec work = describe(compressor, CODEC_ENCODE, segment);
    size_t bytes = work.stride * work.members;
    compressor->part =
        (struct collective){compressor->whole->signature,
                            gathers ? CONVOY_ALLGATHER : CONVOY_ALLTOALL,
                            .input = gathers ? work.results + work.self * work.stride : work.raw_out,
                            gathers ? work.results : work.raw_in,
                            gathers ? work.stride : bytes,
                            bytes,
                            1,
                            compressor->ready,
                            compressor->finished};
    if (compressor->whole->signature.on_device)
        gpu->record(compressor->ready, compressor->stream);
    group_submit(compressor->layer.inner, &compressor->part);
}

static void begin_turn(struct compressor *compressor) {
    size_t turn = ++compressor->turn, k = turn / 2 - 1;
    bool gathers = turn % 2;
    start_transfer(compressor, gathers, gathers ? k - 1 : k);
    if (gathers) {
        add_task(compressor, CODEC_ENCODE, k + 1);
    } else {
        add_task(compressor, CODEC_REDUCE, k - 1);
        add_task(compressor, CODEC_DECODE, k - 2);
    }
}

static void work_a_little(struct compressor *compressor) {
    struct codec *task = &compressor->tasks[compressor->task_count - 1], slice = *task;
    slice.items = MIN(task->items, SLICE_BLOCKS);
    host_kernel(KERNEL_codec, &slice);
    task->first += slice.items;
    task->items -= slice.items;
    compressor->task_count -= !task->items;
}

/* No kernel is queued until the caller's stream has got here, so draining ours is always quick. */
static convoy_status prepare(struct compressor *compressor, struct error *error) {
    bool device = compressor->whole->signature.on_device;
    if (device && !compressor->stream) {
        compressor->stream = gpu->stream_create();
        compressor->ready = gpu->event_create();
        compressor->finished = gpu->event_create();
    }
    convoy_tensor place = {.memory = device, compressor->stream};
    if (!compressor->buffers[device] &&
        !(compressor->buffers[device] = memory_allocate(&place, BUFFERS * (size_t)BUFFER_BYTES)))
        return fail_memory(error);
    convoy_status status = device ? gpu->poll(compressor->whole->ready, error) : CONVOY_OK;
    if (status == CONVOY_PENDING)
        clock_sleep_us(NAP_US);
    else if (!status)
        begin_turn(compressor);
    return status;
}

static convoy_status go_on(struct compressor *compressor, uint64_t deadline_ms, struct error *error) {
    if (!compressor->turn)
        return prepare(compressor, error);
    convoy_status status =
        compressor->part.done
            ? CONVOY_OK
            : group_advance(compressor->layer.inner, compressor->task_count ? 0 : deadline_ms, error);
    if (is_error(status))
        return status;
    if (compressor->task_count) {
        work_a_little(compressor);
    } else if (compressor->part.done && compressor->turn < 2 * compressor->segments + 4) {
        begin_turn(compressor);
    } else if (compressor->part.done) {
        status = compressor->whole->signature.on_device ? gpu->drain(compressor->stream, error) : CONVOY_OK;
        compressor->whole->done = !status;
        compressor->whole = NULL;
    }
    return status;
}

static convoy_status compressor_advance(struct group *group, uint64_t deadline_ms, struct error *error) {
    struct compressor *compressor = (struct compressor *)group;
    if (!compressor->whole)
        return group_advance(compressor->layer.inner, deadline_ms, error);
    do {
        if (is_error(go_on(compressor, deadline_ms, error)))
            return error->status;
    } while (compressor->whole && !group_must_return(group, deadline_ms));
    return compressor->whole ? CONVOY_PENDING : CONVOY_OK;
}

static convoy_status compressor_abort(struct group *group, struct error *error) {
    struct compressor *compressor = (struct compressor *)group;
    return layer_abort(&compressor->layer, compressor->stream, error);
}

static void compressor_close(struct group *group) {
    struct compressor *compressor = (struct compressor *)group;
    struct compressor closed = *compressor;
    layer_free(&compressor->layer);
    for (convoy_memory memory = CONVOY_HOST; memory <= CONVOY_CUDA; memory++)
        memory_free(&(convoy_tensor){.memory = memory}, closed.buffers[memory],
                    BUFFERS * (size_t)BUFFER_BYTES);
    if (closed.stream) {
        gpu->event_destroy(closed.ready);
        gpu->event_destroy(closed.finished);
        gpu->stream_destroy(closed.stream);
    }
}

convoy_status compressor_wrap(struct group **group, struct error *error) {
    static const struct group_methods methods = {compressor_submit, compressor_advance, compressor_abort,
                                                 compressor_close};
    return layer_wrap(group, &methods, sizeof(struct compressor), error);
}
