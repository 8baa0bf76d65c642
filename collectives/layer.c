#include "collectives/layer.h"

#include "collectives/device/device.h"
#include <stdlib.h>

convoy_status layer_wrap(struct group **group, const struct group_methods *methods, size_t size,
                         struct error *error) {
    struct group *inner = *group;
    struct layer *layer = calloc(1, size);
    *group = layer ? &layer->base : NULL;
    if (!layer) {
        group_close(inner);
        return fail_memory(error);
    }
    *layer = (struct layer){{methods, inner->membership, inner->suspects}, inner};
    return CONVOY_OK;
}

convoy_status layer_abort(struct layer *layer, void *stream, struct error *error) {
    convoy_status status = group_abort(layer->inner, error);
    return status || !stream ? status : gpu->drain(stream, error);
}

void layer_free(struct layer *layer) {
    group_close(layer->inner);
    free(layer);
}
