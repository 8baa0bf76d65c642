/* Limits that both ends of the protocol enforce. */
#ifndef BASE_BOUNDS_H
#define BASE_BOUNDS_H

enum {
    MAX_REPLICAS = 1024,
    MAX_RANKS = 1024,
    MAX_BATCHES_PER_STEP = 65536,
    MIN_HEARTBEAT_TIMEOUT_MS = 100,
};

#endif
