/* Every collective, out of a carrier's sends and receives. The results have the socket back end's bits. */
#ifndef COLLECTIVES_CARRIED_DIRECT_H
#define COLLECTIVES_CARRIED_DIRECT_H

#include "base/alloc.h"
#include "collectives/collective.h"
#include "collectives/device/kernels.h"

enum { MOVER_SCRATCH_BYTES = 16 * MIB };

/* Carriers extend it. Its calls take effect in order, but transfers only by the `flush` that follows. */
struct mover {
    void (*post)(struct mover *mover, bool sends, uint32_t peer, void *data, size_t size);
    convoy_status (*flush)(struct mover *mover, struct error *error);
    void (*combine)(struct mover *mover, const struct combine *work);
    void (*copy)(struct mover *mover, void *to, const void *from, size_t size);
    size_t chunk_bytes;
    uint8_t *scratch;
    uint32_t self, size;
};

/* Not for sends and receives. */
convoy_status direct_run(struct mover *mover, const struct collective *collective, const double *weights,
                         struct error *error);

#endif
