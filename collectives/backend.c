#include "collectives/backend.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "collectives/layer.h"
#include <strings.h>

convoy_status backend_find(const char *name, const struct backend **backend, struct error *error) {
    static const struct backend *const backends[] = {&socket_backend, &tcp_backend, &gloo_backend,
                                                     &nccl_backend};
    for (size_t i = 0; i < LENGTH(backends); i++) {
        if (strcasecmp(name, backends[i]->name) != 0)
            continue;
        if (backends[i]->load && backends[i]->load(error))
            return fail(error, error->status, "cannot use the back end %s: %s", backends[i]->name,
                        error->text);
        *backend = backends[i];
        return CONVOY_OK;
    }
    return fail(error, CONVOY_INVALID,
                "there is no back end \"%s\"; use \"socket\", \"tcp\", \"gloo\" or \"nccl\"", name);
}

convoy_status group_open(struct endpoint *endpoint, const struct membership *membership, struct group **group,
                         struct error *error) {
    if (endpoint->backend->open(endpoint, membership, group, error) ||
        (!endpoint->backend->on_device && staged_wrap(group, error)))
        return error->status;
    return compressor_wrap(group, error);
}

bool group_must_return(const struct group *group, uint64_t deadline_ms) {
    return clock_ms() >= deadline_ms || atomic_load(&group->membership.alarm->raised);
}
