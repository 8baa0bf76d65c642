#include "base/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[DTYPE_COUNT] = {
    [CONVOY_F32] = {"f32", 4},   [CONVOY_F64] = {"f64", 8}, [CONVOY_F16] = {"f16", 2},
    [CONVOY_BF16] = {"bf16", 2}, [CONVOY_I32] = {"i32", 4}, [CONVOY_I64] = {"i64", 8},
    [CONVOY_U8] = {"u8", 1},
};

size_t dtype_size(convoy_dtype dtype) {
    return dtypes[dtype].size;
}

const char *dtype_name(convoy_dtype dtype) {
    return (unsigned)dtype < DTYPE_COUNT ? dtypes[dtype].name : "?";
}

convoy_status tensor_check(const convoy_tensor *tensor, const char *what, struct error *error) {
    if (!tensor || (!tensor->data && tensor->count))
        return fail(error, CONVOY_INVALID, "%s has no data", what);
    return tensor_check_form(tensor, what, error);
}

convoy_status tensor_check_form(const convoy_tensor *tensor, const char *what, struct error *error) {
    if ((unsigned)tensor->dtype >= DTYPE_COUNT)
        return fail(error, CONVOY_INVALID, "%s has the unknown type %d", what, (int)tensor->dtype);
    if ((unsigned)tensor->memory > CONVOY_CUDA)
        return fail(error, CONVOY_INVALID, "%s is in the unknown memory %d", what, (int)tensor->memory);
    if (tensor->count > MAX_ELEMENTS)
        return fail(error, CONVOY_INVALID, "%s has %zu elements; the limit is 2^48", what, tensor->count);
    if (tensor->dimensions > CONVOY_MAX_DIMENSIONS)
        return fail(error, CONVOY_INVALID, "%s has %u dimensions; the limit is %d", what, tensor->dimensions,
                    CONVOY_MAX_DIMENSIONS);
    uint64_t product = 1;
    bool overflow = false;
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        overflow |= __builtin_mul_overflow(product, tensor->shape[i], &product);
    if (tensor->dimensions && (overflow || product != tensor->count))
        return fail(error, CONVOY_INVALID, "the shape of %s does not multiply to its %zu elements", what,
                    tensor->count);
    return CONVOY_OK;
}

bool tensor_alike(const convoy_tensor *a, const convoy_tensor *b) {
    if (a->dtype != b->dtype || a->count != b->count)
        return false;
    if (a->dimensions <= 1 && b->dimensions <= 1)
        return true;
    return a->dimensions == b->dimensions && !memcmp(a->shape, b->shape, a->dimensions * sizeof *a->shape);
}

const char *tensor_describe(const convoy_tensor *tensor, char out[TENSOR_TEXT_SIZE]) {
    int at = sprintf(out, "%s[%" PRIu64, dtype_name(tensor->dtype),
                     tensor->dimensions ? tensor->shape[0] : (uint64_t)tensor->count);
    for (uint32_t i = 1; i < tensor->dimensions; i++)
        at += sprintf(out + at, ", %" PRIu64, tensor->shape[i]);
    sprintf(out + at, "]");
    return out;
}
