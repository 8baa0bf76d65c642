#include "collectives/collective.h"

#include "collectives/device/device.h"
#include <inttypes.h>

static const char *kind_name(unsigned kind) {
    static const char *const names[] = {"all-reduce", "broadcast", "all-gather", "reduce-scatter",
                                        "all-to-all", "send",      "receive"};
    return kind <= CONVOY_RECEIVE ? names[kind] : "unknown collective";
}

static bool reduces(unsigned kind) {
    return kind == CONVOY_ALLREDUCE || kind == CONVOY_REDUCE_SCATTER;
}

const char *signature_name(const struct signature *signature, char out[SIGNATURE_TEXT_SIZE]) {
    static const char *const reductions[] = {" (sum)", " (mean)", " (min)", " (max)"};
    static const char *const compressions[] = {"", "bf16", "int8", "fp8"};
    char detail[32] = "";
    if (reduces(signature->kind) && signature->reduction <= CONVOY_MAX)
        TEXT_COPY(detail, reductions[signature->reduction]);
    if (reduces(signature->kind) && signature->reduction <= CONVOY_MEAN && signature->compression &&
        signature->compression <= CONVOY_COMPRESS_FP8)
        text_format(detail, sizeof detail, " (%s, as %s)", signature->reduction ? "mean" : "sum",
                    compressions[signature->compression]);
    if (signature->kind == CONVOY_BROADCAST)
        text_format(detail, sizeof detail, " from member %u", signature->root);
    if (signature->is_vote)
        text_format(out, SIGNATURE_TEXT_SIZE, "vote");
    else
        text_format(out, SIGNATURE_TEXT_SIZE, "%s%s of %s[%" PRIu64 "]%s", kind_name(signature->kind), detail,
                    dtype_name(signature->dtype), signature->count,
                    signature->on_device ? " on the GPU" : "");
    return out;
}

const char *signature_describe(const struct signature *signature, char out[SIGNATURE_TEXT_SIZE]) {
    char name[SIGNATURE_TEXT_SIZE];
    text_format(out, SIGNATURE_TEXT_SIZE, "%s %s step %" PRIu64,
                signature->is_vote ? "the commit" : signature_name(signature, name),
                signature->is_vote ? "of" : "in", signature->step);
    return out;
}

static convoy_status check_overlap(const struct collective *collective, uint32_t self, struct error *error) {
    uintptr_t input = (uintptr_t)collective->input, output = (uintptr_t)collective->output;
    if (input >= output + collective->output_bytes || output >= input + collective->input_bytes)
        return CONVOY_OK;
    bool in_place = input == output && collective->kind != CONVOY_ALLTOALL;
    if (collective->kind == CONVOY_ALLGATHER)
        in_place = input == output + self * collective->input_bytes;
    if (collective->kind == CONVOY_REDUCE_SCATTER)
        in_place = output == input + self * collective->output_bytes;
    if (in_place)
        return CONVOY_OK;
    return fail(error, CONVOY_INVALID, "the input and output of this %s overlap; give it separate buffers",
                kind_name(collective->kind));
}

/* Gives the number of elements that the signature counts. */
static convoy_status check_sizes(convoy_collective_kind kind, const convoy_tensor *input,
                                 const convoy_tensor *output, uint32_t size, size_t *count,
                                 struct error *error) {
    size_t input_blocks = collective_input_blocks(kind, size),
           output_blocks = collective_output_blocks(kind, size);
    *count = input->count / input_blocks;
    if (input->dtype == output->dtype && input->count == *count * input_blocks &&
        output->count == *count * output_blocks)
        return CONVOY_OK;
    char from[TENSOR_TEXT_SIZE], to[TENSOR_TEXT_SIZE];
    return fail(
        error, CONVOY_INVALID,
        "%s among %u members cannot turn %s into %s; it takes %zu and gives %zu equal blocks of one type",
        kind_name(kind), size, tensor_describe(input, from), tensor_describe(output, to), input_blocks,
        output_blocks);
}

static convoy_status take_compression(struct collective *collective, const convoy_collective *request,
                                      struct error *error) {
    const convoy_tensor *input = request->input, *residual = request->residual;
    if (!request->compression && !residual)
        return CONVOY_OK;
    if (!request->compression || (unsigned)request->compression > CONVOY_COMPRESS_FP8 ||
        request->kind != CONVOY_ALLREDUCE || request->reduction > CONVOY_MEAN ||
        !dtype_fits_f32(input->dtype))
        return fail(error, CONVOY_INVALID,
                    "only a sum or mean all-reduce of f32, f16 or bf16 can be compressed, and only a "
                    "compressed one has a residual");
    if (residual &&
        (tensor_check(residual, "a residual", error) || device_check(residual, "a residual", error)))
        return error->status;
    if (residual &&
        (residual->dtype != CONVOY_F32 || residual->count != input->count ||
         residual->memory != input->memory || (on_device(input) && residual->stream != input->stream) ||
         (uintptr_t)residual->data % sizeof(float)))
        return fail(error, CONVOY_INVALID, "a residual must be f32[%zu], where its input is", input->count);
    collective->signature.compression = (uint8_t)request->compression;
    collective->residual = residual ? residual->data : NULL;
    return CONVOY_OK;
}

convoy_status collective_prepare(struct collective *collective, const convoy_collective *request,
                                 uint32_t self, uint32_t size, struct error *error) {
    convoy_collective_kind kind = request->kind;
    if ((unsigned)kind > CONVOY_RECEIVE || (reduces(kind) && (unsigned)request->reduction > CONVOY_MAX))
        return fail(error, CONVOY_INVALID, "there is no collective %d with reduction %d", (int)kind,
                    (int)request->reduction);
    bool pairwise = kind == CONVOY_SEND || kind == CONVOY_RECEIVE;
    if ((pairwise || kind == CONVOY_BROADCAST) &&
        (request->peer >= size || (pairwise && request->peer == self)))
        return fail(error, CONVOY_INVALID, "member %u of %u cannot name member %u in a %s", self, size,
                    request->peer, kind_name(kind));
    bool reads = kind != CONVOY_RECEIVE && (kind != CONVOY_BROADCAST || request->peer == self);
    bool writes = kind != CONVOY_SEND;
    const convoy_tensor *input = reads ? request->input : request->output;
    const convoy_tensor *output = writes ? request->output : request->input;
    size_t count = 0;
    if (tensor_check(input, reads ? "a collective's input" : "a collective's output", error) ||
        tensor_check(output, "a collective's output", error) ||
        check_sizes(kind, input, output, size, &count, error))
        return error->status;
    if (((uintptr_t)input->data | (uintptr_t)output->data) % dtype_size(input->dtype))
        return fail(error, CONVOY_INVALID, "the buffers of this %s are not aligned for %s", kind_name(kind),
                    dtype_name(input->dtype));
    if (input->memory != output->memory || (on_device(input) && input->stream != output->stream))
        return fail(error, CONVOY_INVALID,
                    "the input and output of this %s must be in the same memory, and on one stream",
                    kind_name(kind));
    if (device_check(input, "a collective's input", error) ||
        device_check(output, "a collective's output", error))
        return error->status;
    *collective = (struct collective){
        .signature = {.count = count,
                      .root = (uint16_t)(kind == CONVOY_BROADCAST ? request->peer : 0),
                      .on_device = on_device(input),
                      .kind = (uint8_t)(pairwise ? CONVOY_SEND : kind),
                      .dtype = (uint8_t)input->dtype,
                      .reduction = (uint8_t)(reduces(kind) ? request->reduction : 0)},
        .kind = kind,
        .peer = request->peer,
        .input = input->data,
        .output = output->data,
        .input_bytes = reads ? tensor_bytes(input) : 0,
        .output_bytes = writes ? tensor_bytes(output) : 0,
        .weight = 1,
    };
    return take_compression(collective, request, error) ? error->status
                                                        : check_overlap(collective, self, error);
}
