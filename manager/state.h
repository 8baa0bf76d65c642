/* The tracked state: listing it, and replacing it with a snapshot's. Only the training thread comes here. */
#ifndef MANAGER_STATE_H
#define MANAGER_STATE_H

#include "manager/state_list.h"

struct state_provider {
    char *prefix; /* Its name and a slash. */
    convoy_state_callbacks callbacks;
};

struct state {
    convoy_state tracked[2]; /* Replicated, and local. */
    struct state_provider *providers;
    size_t provider_count, provider_capacity;
    bool sealed;
};

convoy_status state_track(struct state *state, const char *name, const convoy_tensor *tensor, bool local,
                          struct error *error);
convoy_status state_track_callbacks(struct state *state, const char *name,
                                    const convoy_state_callbacks *callbacks, struct error *error);
bool state_is_empty(const struct state *state);
/* Ends tracking, and checks that no names clash. */
convoy_status state_seal(struct state *state, struct error *error);
void state_free(struct state *state);

convoy_status state_hash(const struct state *state, uint64_t *hash, struct error *error);
convoy_status state_snapshot(const struct state *state, const struct position *position,
                             struct snapshot **snapshot, struct error *error);

/* Whether the snapshot is of the same model: all of it, if `whole`. `ours` and `theirs` name the two sides.
 */
convoy_status state_match(const struct state *state, const struct snapshot *snapshot, bool whole,
                          const char *ours, const char *theirs, struct error *error);
/* The snapshot must match. */
convoy_status state_restore(const struct state *state, const struct snapshot *snapshot, bool whole,
                            struct error *error);
convoy_status state_load_weights(struct state *state, const char *path, struct error *error);

#endif
