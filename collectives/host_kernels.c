/* Runs on the processor the kernels that it shares with the GPU. KERNEL_NAME names the build for one
 * instruction set. */
#include "collectives/reduce.h"

SCALAR void run_codec(struct codec work, convoy_compression compression, convoy_dtype dtype) {
    for (size_t item = 0; item < work.items; item++)
        codec_block(&work, compression, dtype, item);
}

SCALAR void run_outer(struct outer work, enum outer_move move, convoy_dtype dtype, bool has_momentum) {
    for (size_t i = 0; i < work.count; i++)
        outer_element(&work, i, move, dtype, has_momentum);
}

SCALAR void run_type(enum kernel kernel, const void *work, convoy_dtype dtype) {
    const struct codec *codec = work;
    const struct outer *outer = work;
    if (kernel == KERNEL_codec && codec->compression == CONVOY_COMPRESS_BF16)
        run_codec(*codec, CONVOY_COMPRESS_BF16, dtype);
    else if (kernel == KERNEL_codec && codec->compression == CONVOY_COMPRESS_INT8)
        run_codec(*codec, CONVOY_COMPRESS_INT8, dtype);
    else if (kernel == KERNEL_codec)
        run_codec(*codec, CONVOY_COMPRESS_FP8, dtype);
    else if (outer->move == OUTER_DIFFERENCE)
        run_outer(*outer, OUTER_DIFFERENCE, dtype, false);
    else if (outer->move == OUTER_UPDATE && outer->velocity)
        run_outer(*outer, OUTER_UPDATE, dtype, true);
    else if (outer->move == OUTER_UPDATE)
        run_outer(*outer, OUTER_UPDATE, dtype, false);
    else if (outer->move == OUTER_RESET)
        run_outer(*outer, OUTER_RESET, dtype, false);
    else
        run_outer(*outer, OUTER_ADOPT, dtype, false);
}

void KERNEL_NAME(enum kernel kernel, const void *work) {
    convoy_dtype dtype =
        kernel == KERNEL_codec ? ((const struct codec *)work)->dtype : ((const struct outer *)work)->dtype;
    if (dtype == CONVOY_F32)
        run_type(kernel, work, CONVOY_F32);
    else if (dtype == CONVOY_BF16)
        run_type(kernel, work, CONVOY_BF16);
    else
        run_type(kernel, work, CONVOY_F16);
}
