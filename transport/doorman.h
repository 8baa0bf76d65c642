/* Sees each connection that gRPC accepts in this process. gRPC neither limits their number, nor says when one
 * closes. It is linked in, so the linker hands its calls of accept4 to the doorman. */
#ifndef TRANSPORT_DOORMAN_H
#define TRANSPORT_DOORMAN_H

#include "transport/address.h"
#include <grpc/grpc.h>

/* A number for the call's connection that no other will have, or 0 if it is not known. */
uint64_t doorman_identify(grpc_call *call);
/* False once the connection has closed. */
bool doorman_find(uint64_t connection, struct address *peer);

#endif
