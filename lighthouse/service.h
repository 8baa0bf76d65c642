/* The lighthouse as a service: its rules, driven from gRPC on a thread of its own. */
#ifndef LIGHTHOUSE_SERVICE_H
#define LIGHTHOUSE_SERVICE_H

#include "base/log.h"
#include "transport/address.h"

struct lighthouse;

struct lighthouse_options {
    const char *token;
    const struct logger *logger; /* Outlives the lighthouse. */
    bool is_first;               /* No job can be running from an earlier lighthouse at this address. */
};

/* These fill in the port if it was 0. After a failure of the first, still stop the lighthouse. */
convoy_status lighthouse_start(const struct lighthouse_options *options, struct address *address,
                               struct lighthouse **lighthouse, struct error *error);
convoy_status lighthouse_serve_http(struct lighthouse *lighthouse, struct address *address,
                                    struct error *error);
void lighthouse_stop(struct lighthouse *lighthouse);

#endif
