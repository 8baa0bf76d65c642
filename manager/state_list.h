/* Lists of named tensors: what is tracked, what a save callback gives, and what a load callback gets. */
#ifndef MANAGER_STATE_LIST_H
#define MANAGER_STATE_LIST_H

#include "checkpoint/snapshot.h"
#include <convoy/state.h>

/* One that is being filled owns its names; a view into a snapshot does not, and is sorted. */
struct convoy_state {
    convoy_parameter *tensors;
    size_t count, capacity;
    const char *prefix; /* Of the names, which callbacks neither give nor see. */
    struct error error;
};

convoy_status list_check_name(const char *prefix, const char *name, struct error *error);
convoy_status list_add(convoy_state *list, const char *prefix, const char *name, const convoy_tensor *tensor,
                       struct error *error);
void list_free(convoy_state *list);

/* Waits for the caller's work on the GPU. Between steps no stream of the caller's waits for a collective. */
convoy_status tensors_drain(const convoy_parameter *tensors, size_t count, struct error *error);

/* Overwrites each target with its namesake in the view, or none of them if one is unlike its namesake.
 * Unless `all`, a target may have none. */
convoy_status list_copy_out(const convoy_state *view, const convoy_parameter *targets, size_t count, bool all,
                            struct error *error);

#endif
