/* Which replica computes which batches. Every member works it out alike, from the ledger and the roster. */
#ifndef MANAGER_DEAL_H
#define MANAGER_DEAL_H

#include "base/bounds.h"
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The batches still to do: first those that lost replicas returned, then all from the cursor on. Only a step
 * of one batch per replica returns any, which bounds them. */
struct ledger {
    uint64_t cursor;
    size_t returned_count;
    uint64_t returned[MAX_REPLICAS];
};

/* The replicas that a step was dealt to, in order. */
struct roster {
    uint32_t count;
    uint32_t batches; /* In all. */
    struct seat {
        uint64_t id;
        bool lost;
    } seats[MAX_REPLICAS];
};

uint32_t deal_share_size(const struct roster *roster, uint32_t seat);
/* Writes the batches of one seat and returns how many they are. */
size_t deal_share(const struct ledger *ledger, const struct roster *roster, uint32_t seat, uint64_t *batches);

/* Writes what the seat gets in each of the next `steps`, as far as there is room, and returns how many that
 * is. */
size_t deal_ahead(const struct ledger *ledger, const struct roster *roster, uint32_t seat, uint64_t steps,
                  uint64_t *batches, size_t capacity);

/* Books a committed step. Writes the batches that it used, unless `used` is NULL, and returns how many they
 * are. */
size_t deal_commit(struct ledger *ledger, const struct roster *roster, uint64_t *used);

#endif
