#include "manager/state.h"

#include "checkpoint/digest.h"
#include "checkpoint/load.h"
#include <stdlib.h>
#include <string.h>

enum { REPLICATED, LOCAL };

static convoy_status check_unsealed(const struct state *state, struct error *error) {
    return state->sealed ? fail(error, CONVOY_INVALID, "track all state before the first convoy_next_step")
                         : CONVOY_OK;
}

convoy_status state_track(struct state *state, const char *name, const convoy_tensor *tensor, bool local,
                          struct error *error) {
    return check_unsealed(state, error) ? error->status
                                        : list_add(&state->tracked[local], "", name, tensor, error);
}

static bool starts_with(const char *text, const char *prefix) {
    return !strncmp(text, prefix, strlen(prefix));
}

static const struct state_provider *provider_of(const struct state *state, const char *name) {
    for (size_t i = 0; i < state->provider_count; i++)
        if (starts_with(name, state->providers[i].prefix))
            return &state->providers[i];
    return NULL;
}

convoy_status state_track_callbacks(struct state *state, const char *name,
                                    const convoy_state_callbacks *callbacks, struct error *error) {
    char *prefix = NULL;
    if (check_unsealed(state, error) || list_check_name("", name, error))
        return error->status;
    if (!callbacks || !callbacks->save || !callbacks->load)
        return fail(error, CONVOY_INVALID, "\"%s\" needs both a save and a load callback", name);
    if (!array_reserve(&state->providers, &state->provider_capacity, state->provider_count + 1,
                       sizeof *state->providers) ||
        asprintf(&prefix, "%s/", name) < 0)
        return fail_memory(error);
    state->providers[state->provider_count++] = (struct state_provider){prefix, *callbacks};
    for (size_t i = 0; i + 1 < state->provider_count; i++)
        if (starts_with(prefix, state->providers[i].prefix) ||
            starts_with(state->providers[i].prefix, prefix))
            return fail(error, CONVOY_INVALID, "the callbacks for %s and for %s would save the same names",
                        prefix, state->providers[i].prefix);
    return CONVOY_OK;
}

bool state_is_empty(const struct state *state) {
    return !state->tracked[REPLICATED].count && !state->tracked[LOCAL].count && !state->provider_count;
}

static convoy_status sort_unique(convoy_parameter *tensors, size_t count, struct error *error) {
    tensors_sort(tensors, count);
    for (size_t i = 1; i < count; i++)
        if (!strcmp(tensors[i - 1].name, tensors[i].name))
            return fail(error, CONVOY_INVALID, "two tensors are tracked as \"%s\"", tensors[i].name);
    return CONVOY_OK;
}

static const convoy_tensor *find_tracked(const struct state *state, bool local, const char *name) {
    return tensors_find(state->tracked[local].tensors, state->tracked[local].count, name);
}

static convoy_status sort_tracked(struct state *state, struct error *error) {
    for (int local = REPLICATED; local <= LOCAL; local++) {
        convoy_state *list = &state->tracked[local];
        if (sort_unique(list->tensors, list->count, error))
            return error->status;
        for (size_t i = 0; i < list->count; i++) {
            const char *name = list->tensors[i].name;
            if (provider_of(state, name) || (local && find_tracked(state, REPLICATED, name)))
                return fail(error, CONVOY_INVALID, "the name \"%s\" is taken by other tracked state", name);
        }
    }
    return CONVOY_OK;
}

convoy_status state_seal(struct state *state, struct error *error) {
    state->sealed = true;
    return sort_tracked(state, error);
}

void state_free(struct state *state) {
    list_free(&state->tracked[REPLICATED]);
    list_free(&state->tracked[LOCAL]);
    for (size_t i = 0; i < state->provider_count; i++)
        free(state->providers[i].prefix);
    free(state->providers);
}

/* All of the state, sorted by name. */
struct inventory {
    convoy_parameter *tensors;
    size_t count;
    convoy_state saved; /* Owns the names that came from callbacks. */
};

static void inventory_free(struct inventory *inventory) {
    free(inventory->tensors);
    list_free(&inventory->saved);
}

static convoy_status take_inventory(const struct state *state, bool local_too, struct inventory *inventory,
                                    struct error *error) {
    convoy_state *saved = &inventory->saved;
    for (size_t i = 0; i < state->provider_count; i++) {
        const convoy_state_callbacks *callbacks = &state->providers[i].callbacks;
        saved->prefix = state->providers[i].prefix;
        convoy_status status =
            callbacks->local && !local_too ? CONVOY_OK : callbacks->save(callbacks->context, saved);
        if (saved->error.status)
            return fail(error, saved->error.status, "%s", saved->error.text);
        if (status)
            return fail(error, CONVOY_FAILED, "the save callback for %s failed", saved->prefix);
    }
    const convoy_state *lists[] = {&state->tracked[REPLICATED], saved, &state->tracked[LOCAL]};
    inventory->tensors =
        calloc(lists[0]->count + lists[1]->count + lists[2]->count + 1, sizeof *inventory->tensors);
    if (!inventory->tensors)
        return fail_memory(error);
    for (size_t list = 0; list < LENGTH(lists) - !local_too; list++)
        for (size_t i = 0; i < lists[list]->count; i++)
            inventory->tensors[inventory->count++] = lists[list]->tensors[i];
    if (sort_unique(inventory->tensors, inventory->count, error))
        return error->status;
    return tensors_drain(inventory->tensors, inventory->count, error);
}

convoy_status state_hash(const struct state *state, uint64_t *hash, struct error *error) {
    struct inventory inventory = {0};
    convoy_status status = take_inventory(state, false, &inventory, error);
    if (!status)
        status = tensors_digest(inventory.tensors, inventory.count, hash, error);
    inventory_free(&inventory);
    return status;
}

convoy_status state_snapshot(const struct state *state, const struct position *position,
                             struct snapshot **snapshot, struct error *error) {
    struct inventory inventory = {0};
    convoy_status status = take_inventory(state, true, &inventory, error);
    if (!status)
        status = snapshot_take(position, inventory.tensors, inventory.count, snapshot, error);
    inventory_free(&inventory);
    return status;
}

convoy_status state_match(const struct state *state, const struct snapshot *snapshot, bool whole,
                          const char *ours, const char *theirs, struct error *error) {
    char our_shape[TENSOR_TEXT_SIZE], their_shape[TENSOR_TEXT_SIZE];
    for (int local = REPLICATED; local <= LOCAL; local++)
        for (size_t i = 0; i < state->tracked[local].count; i++) {
            const convoy_parameter *entry = &state->tracked[local].tensors[i];
            const convoy_tensor *found = tensors_find(snapshot->tensors, snapshot->tensor_count, entry->name);
            if (found ? !tensor_alike(found, &entry->tensor) : whole)
                return fail(error, CONVOY_MISMATCH, "%s tracks \"%s\" as %s, but %s has %s", ours,
                            entry->name, tensor_describe(&entry->tensor, our_shape), theirs,
                            found ? tensor_describe(found, their_shape) : "no such tensor");
        }
    for (size_t i = 0; i < snapshot->tensor_count; i++) {
        const char *name = snapshot->tensors[i].name;
        if (!find_tracked(state, REPLICATED, name) && !find_tracked(state, LOCAL, name) &&
            !provider_of(state, name))
            return fail(error, CONVOY_MISMATCH, "%s has \"%s\" as %s, but %s does not track it", theirs, name,
                        tensor_describe(&snapshot->tensors[i].tensor, their_shape), ours);
    }
    return CONVOY_OK;
}

static convoy_status load_provider(const struct state_provider *provider, const struct snapshot *snapshot,
                                   bool whole, struct error *error) {
    size_t first = tensors_lower_bound(snapshot->tensors, snapshot->tensor_count, provider->prefix),
           end = first;
    while (end < snapshot->tensor_count && starts_with(snapshot->tensors[end].name, provider->prefix))
        end++;
    convoy_state view = {snapshot->tensors + first, end - first, .prefix = provider->prefix};
    if ((whole || view.count) && provider->callbacks.load(provider->callbacks.context, &view))
        return fail(error, CONVOY_FAILED, "the load callback for %s failed", provider->prefix);
    return CONVOY_OK;
}

convoy_status state_restore(const struct state *state, const struct snapshot *snapshot, bool whole,
                            struct error *error) {
    convoy_state view = {snapshot->tensors, snapshot->tensor_count, .prefix = ""};
    convoy_status status = CONVOY_OK;
    for (int local = REPLICATED; !status && local <= LOCAL; local++)
        status =
            list_copy_out(&view, state->tracked[local].tensors, state->tracked[local].count, whole, error);
    for (size_t i = 0; !status && i < state->provider_count; i++)
        status = load_provider(&state->providers[i], snapshot, whole, error);
    return status;
}

convoy_status state_load_weights(struct state *state, const char *path, struct error *error) {
    if (state->sealed || !path)
        return fail(error, CONVOY_INVALID,
                    "convoy_load_weights needs a path, and comes before the first convoy_next_step");
    struct snapshot *file = NULL;
    if (snapshot_load(&(struct load){path, .may_be_foreign = true}, &file, error))
        return fail(error, error->status, "%s: %s", path, error->text);
    bool failed = sort_tracked(state, error) ||
                  state_match(state, file, false, "this program", path, error) ||
                  state_restore(state, file, false, error);
    snapshot_release(file);
    return failed ? error->status : CONVOY_OK;
}
