/* What a compressed all-reduce computes, block by block, on the processor and on the GPU alike.
 *
 * A segment of a tensor is cut into an equal number of blocks for each member. On the wire a member's part is
 * a header with the sender's weight, and then its blocks: bf16, or an f32 scale and a byte for each element.
 */
#ifndef COLLECTIVES_COMPRESS_CODEC_H
#define COLLECTIVES_COMPRESS_CODEC_H

#include "collectives/scalar.h"
#include <convoy/collectives.h>

enum { CODEC_BLOCK = 128, CODEC_HEADER_BYTES = 64 };
enum codec_stage { CODEC_ENCODE, CODEC_REDUCE, CODEC_DECODE };

struct codec {
    enum codec_stage stage;
    convoy_compression compression;
    convoy_dtype dtype;
    convoy_reduction reduction;
    uint32_t self, members;
    double weight;
    size_t blocks, stride; /* Of each member, and the bytes of its part. */
    size_t first, items;   /* The blocks to work on. To reduce, they count from this member's first. */

    /* These begin at the segment, and have `count` elements or more. The last two may be NULL. */
    size_t count;
    const void *input;
    void *output;
    const float *residual;
    float *next_residual;

    uint8_t *raw_out, *raw_in, *results;
};

SCALAR size_t codec_block_bytes(convoy_compression compression) {
    return compression == CONVOY_COMPRESS_BF16 ? 2 * CODEC_BLOCK : sizeof(float) + CODEC_BLOCK;
}

#define FOR_EACH_IN_BLOCK(i) for (int i = 0; i < CODEC_BLOCK; i++)

/* Both codes give up their largest value to stand for infinity: 127, and E4M3's 448. */
#define INT8_LARGEST 126.0F
#define FP8_LARGEST 416.0F
#define INFINITE_BITS 0x7f800000
#define NAN_BITS 0x7fc00000

SCALAR uint32_t pick_bits(bool condition, uint32_t yes, uint32_t no) {
    return (-(uint32_t)condition & yes) | (~-(uint32_t)condition & no);
}

SCALAR float scale_of(const float *values, float largest_code) {
    int32_t most = 0;
    FOR_EACH_IN_BLOCK(i) {
        int32_t magnitude = (int32_t)(bits_of(values[i]) & 0x7fffffff),
                finite = (int32_t)pick_bits(magnitude < INFINITE_BITS, (uint32_t)magnitude, 0);
        most = finite > most ? finite : most;
    }
    /* Neither 0, nor so large that the largest code would decode as infinity. */
    float scale = float_of((uint32_t)(most < 0x7f7fff00 ? most : 0x7f7fff00)) / largest_code;
    return scale > 0x1p-126F ? scale : 0x1p-126F;
}

/* Adding a power of two rounds to the spacing of floats there, and leaves the multiple in the low bits. */
SCALAR uint32_t encode_byte(float value, float inverse, bool is_fp8) {
    uint32_t magnitude = bits_of(value) & 0x7fffffff, sign = bits_of(value) >> 31;
    float scaled = float_of(magnitude) * inverse;
    uint32_t code = bits_of(scaled + 0x1p23F) - bits_of(0x1p23F);
    if (is_fp8)
        code = pick_bits(scaled < 0x1p-6F, bits_of(scaled + 0x1p14F) - bits_of(0x1p14F),
                         round_off_bits(bits_of(scaled) - (120U << 23), 20));
    code = pick_bits(magnitude == INFINITE_BITS, is_fp8 ? 0x7e : 127, code);
    return pick_bits((int32_t)magnitude > INFINITE_BITS, is_fp8 ? 0x7f : 128,
                     is_fp8 ? code | sign << 7 : (code ^ -sign) + sign);
}

SCALAR float decode_byte(uint8_t byte, float scale, bool is_fp8) {
    int32_t whole = (byte ^ 0x80) - 0x80,
            code = is_fp8      ? byte & 0x7f
                   : whole < 0 ? -whole
                               : whole,
            infinite = is_fp8 ? 0x7e : 127;
    uint32_t value = bits_of((float)code);
    if (is_fp8)
        value = pick_bits(code < 8, bits_of((float)code * 0x1p-9F), ((uint32_t)code << 20) + (120U << 23));
    value = pick_bits(code == infinite, INFINITE_BITS, bits_of(float_of(value) * scale)) |
            (uint32_t)(byte & 0x80) << 24;
    return float_of(pick_bits(code > infinite, NAN_BITS, value));
}

SCALAR void pack_block(convoy_compression compression, const float *__restrict values,
                       uint8_t *__restrict block) {
    if (compression == CONVOY_COMPRESS_BF16) {
        FOR_EACH_IN_BLOCK(i)
            float_put(block, CONVOY_BF16, (size_t)i, values[i]);
        return;
    }
    float scale = scale_of(values, compression == CONVOY_COMPRESS_FP8 ? FP8_LARGEST : INT8_LARGEST),
          inverse = 1 / scale;
    *(float *)block = scale;
    FOR_EACH_IN_BLOCK(i)
        block[sizeof scale + (size_t)i] =
            (uint8_t)encode_byte(values[i], inverse, compression == CONVOY_COMPRESS_FP8);
}

SCALAR void unpack_block(convoy_compression compression, const uint8_t *__restrict block,
                         float *__restrict values) {
    float scale = *(const float *)block;
    FOR_EACH_IN_BLOCK(i)
        values[i] = compression == CONVOY_COMPRESS_BF16 ? float_at(block, CONVOY_BF16, (size_t)i)
                                                        : decode_byte(block[sizeof scale + (size_t)i], scale,
                                                                      compression == CONVOY_COMPRESS_FP8);
}

SCALAR uint8_t *block_at(const struct codec *work, uint8_t *wire, size_t member, size_t block) {
    return wire + member * work->stride + CODEC_HEADER_BYTES + block * codec_block_bytes(work->compression);
}

/* Of the elements from `start` on, how many are in this block. */
SCALAR size_t block_length(const struct codec *work, size_t start) {
    return start >= work->count                ? 0
           : work->count - start < CODEC_BLOCK ? work->count - start
                                               : (size_t)CODEC_BLOCK;
}

/* Adds what the block lost of `values` to the next residual. An infinity would stay there for ever. */
SCALAR void feed_back(const struct codec *work, convoy_compression compression, const float *values,
                      const uint8_t *block, size_t start, float factor, bool adds) {
    float kept[CODEC_BLOCK], *next = work->next_residual + start;
    unpack_block(compression, block, kept);
    for (size_t i = 0, length = block_length(work, start); i < length; i++) {
        uint32_t lost = bits_of((values[i] - kept[i]) * factor);
        next[i] =
            (adds ? next[i] : 0) + float_of(pick_bits((int32_t)(lost & 0x7fffffff) < INFINITE_BITS, lost, 0));
    }
}

SCALAR void encode_block(const struct codec *work, convoy_compression compression, convoy_dtype dtype,
                         size_t item) {
    float values[CODEC_BLOCK];
    size_t start = item * CODEC_BLOCK, length = block_length(work, start), member = item / work->blocks;
    const float *residual = work->residual;
    uint8_t *block = block_at(work, work->raw_out, member, item % work->blocks);
    if (item % work->blocks == 0)
        *(double *)(work->raw_out + member * work->stride) = work->weight;
    if (work->weight <= 0) {
        for (size_t i = 0; residual && i < length; i++)
            work->next_residual[start + i] = residual[start + i];
        return;
    }
    for (size_t i = 0; i < length; i++)
        values[i] = float_at(work->input, dtype, start + i);
    for (size_t i = length; i < CODEC_BLOCK; i++)
        values[i] = 0;
    if (residual)
        for (size_t i = 0; i < length; i++)
            values[i] += residual[start + i];
    pack_block(compression, values, block);
    if (residual)
        feed_back(work, compression, values, block, start, 1, false);
}

SCALAR void reduce_block(const struct codec *work, convoy_compression compression, size_t item) {
    float sums[CODEC_BLOCK] = {0}, values[CODEC_BLOCK];
    double total = 0;
    for (size_t member = 0; member < work->members; member++) {
        double weight = *(const double *)(work->raw_in + member * work->stride);
        if (weight <= 0)
            continue;
        total += weight;
        unpack_block(compression, block_at(work, work->raw_in, member, item), values);
        FOR_EACH_IN_BLOCK(i)
            sums[i] += values[i];
    }
    float divisor = work->reduction == CONVOY_MEAN && total > 0 ? (float)total : 1;
    FOR_EACH_IN_BLOCK(i)
        sums[i] /= divisor;
    uint8_t *block = block_at(work, work->results, work->self, item);
    pack_block(compression, sums, block);
    if (work->residual && work->weight > 0)
        feed_back(work, compression, sums, block, (work->self * work->blocks + item) * CODEC_BLOCK, divisor,
                  true);
}

SCALAR void decode_block(const struct codec *work, convoy_compression compression, convoy_dtype dtype,
                         size_t item) {
    float values[CODEC_BLOCK];
    void *output = work->output;
    unpack_block(compression, block_at(work, work->results, item / work->blocks, item % work->blocks),
                 values);
    for (size_t i = 0, start = item * CODEC_BLOCK, length = block_length(work, start); i < length; i++)
        float_put(output, dtype, start + i, values[i]);
}

/* `compression` and `dtype` are the work's. Passed as constants, they let the compiler make vector code. */
SCALAR void codec_block(const struct codec *work, convoy_compression compression, convoy_dtype dtype,
                        size_t item) {
    if (work->stage == CODEC_ENCODE)
        encode_block(work, compression, dtype, work->first + item);
    else if (work->stage == CODEC_REDUCE)
        reduce_block(work, compression, work->first + item);
    else
        decode_block(work, compression, dtype, work->first + item);
}

#endif
