#ifndef BASE_TENSOR_H
#define BASE_TENSOR_H

#include "base/error.h"

enum { DTYPE_COUNT = CONVOY_U8 + 1, TENSOR_TEXT_SIZE = 192 };

#define MAX_ELEMENTS (UINT64_C(1) << 48)

size_t dtype_size(convoy_dtype dtype);
const char *dtype_name(convoy_dtype dtype); /* In lower case; "?" for what is no type. */

static inline bool dtype_fits_f32(convoy_dtype dtype) {
    return dtype == CONVOY_F32 || dtype == CONVOY_F16 || dtype == CONVOY_BF16;
}

static inline size_t tensor_bytes(const convoy_tensor *tensor) {
    return tensor->count * dtype_size(tensor->dtype);
}

/* `what` names the tensor in the message. */
convoy_status tensor_check(const convoy_tensor *tensor, const char *what, struct error *error);

/* For one that need not have data. */
convoy_status tensor_check_form(const convoy_tensor *tensor, const char *what, struct error *error);

/* Whether type and shape agree, a flat array being the same as one dimension. */
bool tensor_alike(const convoy_tensor *a, const convoy_tensor *b);

/* Such as "f32[784, 256]". Returns `out`. */
const char *tensor_describe(const convoy_tensor *tensor, char out[TENSOR_TEXT_SIZE]);

#endif
