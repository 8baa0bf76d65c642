/* Sees each connection that a gRPC server accepts. gRPC neither limits their number, nor says when one
 * closes. */
#ifndef TRANSPORT_DOORMAN_H
#define TRANSPORT_DOORMAN_H

#include "transport/address.h"
#include <grpc/grpc.h>

enum { DOORMAN_LIMIT = 65536 };

struct doorman;

/* NULL if memory ran out. It must outlive the server that is given `argument`. */
struct doorman *doorman_create(grpc_arg *argument);
void doorman_destroy(struct doorman *doorman);

/* A number for the call's connection that no other will have, or 0 if it is not known. */
uint64_t doorman_identify(struct doorman *doorman, grpc_call *call);
/* False once the connection has closed. */
bool doorman_find(struct doorman *doorman, uint64_t connection, struct address *peer);

#endif
