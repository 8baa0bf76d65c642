/* Calls a log function from a thread of its own, so that one that blocks holds up nobody. Python's needs the
 * interpreter's lock, which heartbeats must never wait for. */
#ifndef BASE_LOG_RELAY_H
#define BASE_LOG_RELAY_H

#include "base/log.h"

struct log_relay;

/* Puts the relay between `logger` and its function. */
convoy_status log_relay_start(struct logger *logger, struct log_relay **relay, struct error *error);
/* Delivers the lines that are left. Accepts NULL. */
void log_relay_stop(struct log_relay *relay);

#endif
