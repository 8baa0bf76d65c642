/* One collective operation, as every back end receives it. */
#ifndef COLLECTIVES_COLLECTIVE_H
#define COLLECTIVES_COLLECTIVE_H

#include "base/tensor.h"
#include <convoy/collectives.h>

/* What members compare to see that they issued the same collective. It crosses the wire as it is. */
struct signature {
    uint64_t step;
    uint64_t count; /* Elements; per member, where a buffer holds a block for each. */
    uint16_t root;
    uint8_t kind; /* A convoy_collective_kind. A receive signs as the send that it expects. */
    uint8_t dtype;
    uint8_t reduction;
    uint8_t is_vote;
    uint8_t on_device;
    uint8_t compression;
};

struct collective {
    struct signature signature;
    convoy_collective_kind kind;
    uint32_t peer;
    const uint8_t *input;
    uint8_t *output;
    size_t input_bytes, output_bytes;
    /* This member's part of a mean's divisor. With 0, its input is left out of any reduction. */
    double weight;
    /* For device tensors, two events. The caller has recorded `ready`. */
    void *ready, *finished;
    /* With error feedback: what is added to the input, and where what is lost this time goes. */
    const float *residual;
    float *next_residual;

    /* Set by the back end. */
    bool touched;  /* It has begun to write the output. */
    bool enqueued; /* Optional, before `done`: `finished` is recorded, and the output is whole once it
                      happens. */
    bool done;
    struct collective *next; /* For the back end's own lists. */
};

/* Checks a user's request against the group that it is for. The caller sets the step and the weight. */
convoy_status collective_prepare(struct collective *collective, const convoy_collective *request,
                                 uint32_t self, uint32_t size, struct error *error);

static inline bool collective_is_pairwise(const struct collective *collective) {
    return collective->kind == CONVOY_SEND || collective->kind == CONVOY_RECEIVE;
}

static inline size_t collective_input_blocks(convoy_collective_kind kind, uint32_t members) {
    return kind == CONVOY_REDUCE_SCATTER || kind == CONVOY_ALLTOALL ? members : 1;
}

static inline size_t collective_output_blocks(convoy_collective_kind kind, uint32_t members) {
    return kind == CONVOY_ALLGATHER || kind == CONVOY_ALLTOALL ? members : 1;
}

enum { SIGNATURE_TEXT_SIZE = 128 };

/* Such as "all-reduce (mean) of f32[10]". These return `out`, and are safe for any bytes. */
const char *signature_name(const struct signature *signature, char out[SIGNATURE_TEXT_SIZE]);
/* With its step. */
const char *signature_describe(const struct signature *signature, char out[SIGNATURE_TEXT_SIZE]);

#endif
