/* The training state: what a joiner must receive.
 *
 * Describe it after convoy_open and before the first convoy_next_step. Convoy reads and writes it only
 * inside convoy_next_step and the calls below, on the calling thread's watch. Change it only after
 * convoy_commit has returned CONVOY_OK. Names are UTF-8, unique, and at most 1,024 bytes. */
#ifndef CONVOY_STATE_H
#define CONVOY_STATE_H

#include <convoy/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Tracks a tensor that is equal on every replica. Its memory stays in place until convoy_close. */
convoy_status convoy_track(convoy_manager *manager, const char *name, const convoy_tensor *tensor);

/* Tracks a tensor that a joiner receives but that is free to differ, such as BatchNorm statistics. */
convoy_status convoy_track_local(convoy_manager *manager, const char *name, const convoy_tensor *tensor);

/* A list of named tensors, valid during the callback that was given it. */
typedef struct convoy_state convoy_state;

/* For state whose tensors come and go, such as the moments of an optimizer that allocates them late.
 * Both callbacks return CONVOY_OK, or anything else to end the loop with CONVOY_FAILED. */
typedef struct convoy_state_callbacks {
    /* Lists the tensors with convoy_state_put. They are copied after it returns, so they must stay valid
     * until the call to the manager that caused it returns. */
    convoy_status (*save)(void *context, convoy_state *state);
    /* Replaces the state with a verified copy of what a peer saved. Its tensors are on the host. Copy the
     * data out before returning. */
    convoy_status (*load)(void *context, const convoy_state *state);
    void *context;
    bool local; /* As for convoy_track_local. */
} convoy_state_callbacks;

/* The tensors are stored as "<name>/<their own name>". */
convoy_status convoy_track_callbacks(convoy_manager *manager, const char *name,
                                     const convoy_state_callbacks *callbacks);

convoy_status convoy_state_put(convoy_state *state, const char *name, const convoy_tensor *tensor);
convoy_status convoy_state_put_all(convoy_state *state, const convoy_parameter *tensors, size_t count);
/* In `load`: overwrites these tensors, on the host or the GPU, with their namesakes, on several threads.
 * If one has none of its type and shape, it returns CONVOY_MISMATCH and changes nothing. */
convoy_status convoy_state_get_all(const convoy_state *state, const convoy_parameter *tensors, size_t count);
size_t convoy_state_count(const convoy_state *state);
/* In no particular order. Returns NULL past the end. `name` may be NULL. */
const convoy_tensor *convoy_state_at(const convoy_state *state, size_t index, const char **name);
/* Returns NULL if there is no such tensor. */
const convoy_tensor *convoy_state_find(const convoy_state *state, const char *name);

/* Sets tracked state from a safetensors file, such as pretrained weights, before the first convoy_next_step.
 * Each tensor in the file must be tracked alike; what the file lacks stays as it is. A checkpoint or a
 * running job that is resumed from still comes first. */
convoy_status convoy_load_weights(convoy_manager *manager, const char *path);

/* Hashes the names and bytes of the replicated state. Equal tags give equal hashes. */
convoy_status convoy_state_hash(convoy_manager *manager, uint64_t *hash);

#ifdef __cplusplus
}
#endif
#endif
