/* The lighthouse as a service: its rules, driven from gRPC on a thread of its own. */
#ifndef LIGHTHOUSE_SERVICE_H
#define LIGHTHOUSE_SERVICE_H

#include "base/log.h"
#include "lighthouse/quorum.h"
#include "transport/address.h"
#include "transport/tls.h"

struct lighthouse;

struct lighthouse_options {
    const char *token;
    const struct logger *logger;     /* Outlives the lighthouse. */
    bool is_first;                   /* No job can be running from an earlier lighthouse at this address. */
    const struct identity *identity; /* May be NULL. */
    const struct torchft_settings *torchft; /* NULL unless stock torchft is served. */
};

/* Fills in the port if it was 0. After a failure, still stop the lighthouse. */
convoy_status lighthouse_start(const struct lighthouse_options *options, struct address *address,
                               struct lighthouse **lighthouse, struct error *error);
void lighthouse_stop(struct lighthouse *lighthouse);

/* These are for any thread. */

/* Carries out the command or writes why it cannot, and returns the status. */
json_t *lighthouse_ask(struct lighthouse *lighthouse, const Wire__Command *command, char problem[TEXT_SIZE]);
/* Whether its thread has come round lately. */
bool lighthouse_is_turning(struct lighthouse *lighthouse);

#endif
