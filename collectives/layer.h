/* A layer is a group around another group. It handles some collectives itself, and passes the rest on. */
#ifndef COLLECTIVES_LAYER_H
#define COLLECTIVES_LAYER_H

#include "collectives/backend.h"

/* Layers extend it. */
struct layer {
    struct group base;
    struct group *inner;
};

/* Puts a new layer of `size` bytes in the place of `*group`. If it cannot, it closes that and sets it to
 * NULL. */
convoy_status layer_wrap(struct group **group, const struct group_methods *methods, size_t size,
                         struct error *error);
/* Aborts the inner group, and drains the layer's stream unless that is NULL. */
convoy_status layer_abort(struct layer *layer, void *stream, struct error *error);
/* Closes the inner group too. */
void layer_free(struct layer *layer);

/* Takes device tensors through pinned memory, for a back end that knows only the host's. */
convoy_status staged_wrap(struct group **group, struct error *error);
/* Runs the all-reduces that are compressed. */
convoy_status compressor_wrap(struct group **group, struct error *error);

#endif
