/* The Gloo module. Gloo's own collectives cannot be aborted, so it moves the bytes for ours. */
#include "collectives/carried/carrier.h"

#include "collectives/carried/direct.h"
#include "collectives/gloo/shim.h"
#include "collectives/module.h"
#include "collectives/reduce.h"
#include <stdlib.h>
#include <string.h>

struct carriage {
    struct mover mover;
    struct gloo_links *links;
};

static struct gloo_links *links_of(struct mover *mover) {
    return ((struct carriage *)mover)->links;
}

static convoy_status report(bool succeeded, const struct gloo_links *links, struct error *error) {
    return succeeded ? CONVOY_OK : fail(error, CONVOY_UNREACHABLE, "Gloo failed: %s", gloo_error(links));
}

static void post(struct mover *mover, bool sends, uint32_t peer, void *data, size_t size) {
    gloo_post(links_of(mover), sends, (int)peer, data, size);
}

static convoy_status flush(struct mover *mover, struct error *error) {
    return report(gloo_flush(links_of(mover)), links_of(mover), error);
}

static void combine(struct mover *mover, const struct combine *work) {
    (void)mover;
    host_kernel(KERNEL_combine, work);
}

static void copy(struct mover *mover, void *to, const void *from, size_t size) {
    (void)mover;
    memcpy(to, from, size);
}

static void destroy(struct carriage *carriage) {
    if (carriage->links)
        gloo_destroy(carriage->links);
    pages_free(carriage->mover.scratch, MOVER_SCRATCH_BYTES);
    free(carriage);
}

static convoy_status create(const struct device *device, const atomic_bool *stop, struct carriage **created,
                            struct error *error) {
    (void)device, (void)stop;
    struct carriage *carriage = malloc(sizeof *carriage);
    if (!carriage)
        return fail_memory(error);
    *carriage = (struct carriage){{post, flush, combine, copy, 1 * MIB, pages_allocate(MOVER_SCRATCH_BYTES)},
                                  gloo_create()};
    if (!carriage->mover.scratch || !carriage->links) {
        destroy(carriage);
        return fail_memory(error);
    }
    *created = carriage;
    return CONVOY_OK;
}

static convoy_status meet(struct carriage *carriage, struct meeting *meeting, struct error *error) {
    carriage->mover.self = meeting->self;
    carriage->mover.size = meeting->size;
    meeting->is_over = true;
    return report(gloo_adopt(carriage->links, (int)meeting->self, (int)meeting->size, meeting->sockets),
                  carriage->links, error);
}

static convoy_status start(struct carriage *carriage, const struct collective *collective,
                           const double *weights, struct error *error) {
    return direct_run(&carriage->mover, collective, weights, error);
}

static void interrupt(struct carriage *carriage) {
    gloo_interrupt(carriage->links);
}

static void halt(struct carriage *carriage) {
    gloo_leave(carriage->links);
}

static const struct carrier table = {create, destroy, meet, start, .interrupt = interrupt, halt};

MODULE(&table);
