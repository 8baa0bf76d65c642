/* DiLoCo's arithmetic on one parameter, on the processor and on the GPU alike. */
#ifndef COLLECTIVES_OUTER_H
#define COLLECTIVES_OUTER_H

#include "collectives/scalar.h"

enum outer_move {
    OUTER_ADOPT,      /* The global weights become the local ones. */
    OUTER_DIFFERENCE, /* Global less local, into `change`. */
    OUTER_UPDATE,     /* A step of the global weights along the mean in `change`. Then mix. */
    OUTER_RESET,      /* The local weights become the global ones. */
};

struct outer {
    enum outer_move move;
    convoy_dtype dtype;
    float rate, momentum, mix;
    size_t count;
    void *local;
    float *global, *change, *velocity; /* No velocity without momentum. */
};

/* The last three arguments are the work's. Passed as constants, they let the compiler make vector code. */
SCALAR void outer_element(const struct outer *work, size_t i, enum outer_move move, convoy_dtype dtype,
                          bool has_momentum) {
    float local = float_at(work->local, dtype, i), global = work->global[i];
    if (move == OUTER_ADOPT) {
        work->global[i] = local;
    } else if (move == OUTER_DIFFERENCE) {
        work->change[i] = global - local;
    } else if (move == OUTER_RESET) {
        float_put(work->local, dtype, i, global);
    } else {
        float direction = work->change[i];
        if (has_momentum) {
            work->velocity[i] = work->momentum * work->velocity[i] + direction;
            direction += work->momentum * work->velocity[i];
        }
        work->global[i] = global -= work->rate * direction;
        /* Without a mix, a local value that has become infinite must not get through as 0 times that. */
        float_put(work->local, dtype, i,
                  global + work->mix * (float_of(work->mix > 0 ? bits_of(local) : bits_of(global)) - global));
    }
}

#endif
