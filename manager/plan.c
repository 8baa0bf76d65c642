#include "manager/lane.h"

#include <stdlib.h>

struct plan *plan_create(const char *secret, uint64_t stall_timeout_ms) {
    struct plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return NULL;
    TEXT_COPY(plan->secret, secret);
    plan->stall_timeout_ms = stall_timeout_ms;
    return plan;
}

bool plan_add_group(struct plan *plan, uint64_t id, uint32_t self, uint32_t size, uint64_t link_timeout_ms) {
    size_t channel = plan->channels++;
    plan->texts[channel] = calloc(size, sizeof *plan->texts[channel]);
    plan->peers[channel] = calloc(size, sizeof *plan->peers[channel]);
    plan->memberships[channel] = (struct membership){id,
                                                     plan->secret,
                                                     self,
                                                     size,
                                                     plan->peers[channel],
                                                     link_timeout_ms,
                                                     plan->stall_timeout_ms,
                                                     channel == CHANNEL_RANKS};
    return plan->texts[channel] && plan->peers[channel];
}

void plan_set_peer(struct plan *plan, uint32_t index, const char *name, const char *address) {
    struct plan_peer *text = &plan->texts[plan->channels - 1][index];
    if (name)
        TEXT_COPY(text->name, name);
    else
        text_format(text->name, sizeof text->name, "rank %u", index);
    TEXT_COPY(text->address, address);
    plan->peers[plan->channels - 1][index] = (struct peer){text->name, text->address};
}

void plan_destroy(struct plan *plan) {
    for (size_t channel = 0; plan && channel < plan->channels; channel++) {
        free(plan->texts[channel]);
        free(plan->peers[channel]);
    }
    free(plan);
}
