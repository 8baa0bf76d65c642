#include "collectives/backend.h"

#include <strings.h>

convoy_status backend_find(const char *name, const struct backend **backend, struct error *error) {
    if (strcasecmp(name, socket_backend.name) != 0)
        return fail(error, CONVOY_INVALID, "there is no back end \"%s\"; use \"%s\"", name,
                    socket_backend.name);
    *backend = &socket_backend;
    return CONVOY_OK;
}
