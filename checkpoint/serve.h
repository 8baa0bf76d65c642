/* Serves one snapshot at a time over HTTP, to those who know its secret. Safe on any thread. */
#ifndef CHECKPOINT_SERVE_H
#define CHECKPOINT_SERVE_H

#include "checkpoint/snapshot.h"
#include "transport/address.h"
#include "transport/tls.h"

#define SNAPSHOT_PATH "/snapshot"

struct snapshot_server;

/* Fills in the port if it was 0. */
convoy_status snapshot_server_start(struct address *address, const struct identity *identity,
                                    struct snapshot_server **server, struct error *error);
void snapshot_server_stop(struct snapshot_server *server);

/* Takes the reference and replaces what was served; transfers under way keep theirs. With NULL, it serves
 * nothing and tells callers to come back later. */
void snapshot_server_publish(struct snapshot_server *server, struct snapshot *snapshot, const char *secret);

#endif
