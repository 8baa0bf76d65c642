#include "manager/deal.h"

#include "base/alloc.h"
#include <string.h>

static uint32_t share_start(const struct roster *roster, uint32_t seat) {
    return (uint32_t)howmany((uint64_t)roster->batches * seat, roster->count);
}

static uint64_t batch_in_line(const struct ledger *ledger, size_t place) {
    return place < ledger->returned_count ? ledger->returned[place]
                                          : ledger->cursor + place - ledger->returned_count;
}

uint32_t deal_share_size(const struct roster *roster, uint32_t seat) {
    return share_start(roster, seat + 1) - share_start(roster, seat);
}

size_t deal_ahead(const struct ledger *ledger, const struct roster *roster, uint32_t seat, uint64_t steps,
                  uint64_t *batches, size_t capacity) {
    size_t start = share_start(roster, seat), share = deal_share_size(roster, seat), count = 0;
    for (; share && count < capacity && count / share < steps; count++)
        batches[count] = batch_in_line(ledger, count / share * roster->batches + start + count % share);
    return count;
}

size_t deal_share(const struct ledger *ledger, const struct roster *roster, uint32_t seat,
                  uint64_t *batches) {
    return deal_ahead(ledger, roster, seat, 1, batches, SIZE_MAX);
}

size_t deal_commit(struct ledger *ledger, const struct roster *roster, uint64_t *used) {
    size_t used_count = 0, kept = 0;
    /* The line is compacted in place: what is written never passes what has been read. */
    for (uint32_t seat = 0; seat < roster->count; seat++)
        if (roster->seats[seat].lost)
            kept += deal_share(ledger, roster, seat, ledger->returned + kept);
        else
            used_count +=
                used ? deal_share(ledger, roster, seat, used + used_count) : deal_share_size(roster, seat);
    size_t taken = MIN(roster->batches, ledger->returned_count), undealt = ledger->returned_count - taken;
    memmove(ledger->returned + kept, ledger->returned + taken, undealt * sizeof *ledger->returned);
    ledger->cursor += roster->batches - taken;
    ledger->returned_count = kept + undealt;
    return used_count;
}
