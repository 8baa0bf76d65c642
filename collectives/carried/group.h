#ifndef COLLECTIVES_CARRIED_GROUP_H
#define COLLECTIVES_CARRIED_GROUP_H

#include "collectives/backend.h"
#include "collectives/carried/worker.h"

struct carried_endpoint {
    struct endpoint base;
    struct endpoint *sockets;
    struct worker *worker;
};

convoy_status carried_open(struct endpoint *endpoint, const struct membership *membership,
                           struct group **group, struct error *error);

#endif
