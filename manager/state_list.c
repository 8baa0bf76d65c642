#include "manager/state_list.h"

#include "checkpoint/copy.h"
#include "collectives/device/device.h"
#include <stdlib.h>
#include <string.h>

void list_free(convoy_state *list) {
    for (size_t i = 0; i < list->count; i++)
        free((char *)list->tensors[i].name);
    free(list->tensors);
}

convoy_status list_check_name(const char *prefix, const char *name, struct error *error) {
    if (text_is_name(name, TENSOR_NAME_SIZE - strlen(prefix)) && strcmp(name, "__metadata__") != 0)
        return CONVOY_OK;
    return fail(
        error, CONVOY_INVALID,
        "\"%s%.80s\" cannot name state: use 1 to 1,024 bytes of printable UTF-8, and not __metadata__",
        prefix, name ? name : "");
}

convoy_status list_add(convoy_state *list, const char *prefix, const char *name, const convoy_tensor *tensor,
                       struct error *error) {
    char *whole = NULL;
    if (list_check_name(prefix, name, error) || tensor_check(tensor, name, error) ||
        device_check(tensor, name, error))
        return error->status;
    if (!array_reserve(&list->tensors, &list->capacity, list->count + 1, sizeof *list->tensors) ||
        asprintf(&whole, "%s%s", prefix, name) < 0)
        return fail_memory(error);
    list->tensors[list->count++] = (convoy_parameter){whole, *tensor};
    return CONVOY_OK;
}

convoy_status convoy_state_put(convoy_state *state, const char *name, const convoy_tensor *tensor) {
    return state->error.status ? state->error.status
                               : list_add(state, state->prefix, name, tensor, &state->error);
}

convoy_status convoy_state_put_all(convoy_state *state, const convoy_parameter *tensors, size_t count) {
    for (size_t i = 0; i < count; i++)
        convoy_state_put(state, tensors[i].name, &tensors[i].tensor);
    return state->error.status;
}

size_t convoy_state_count(const convoy_state *state) {
    return state->count;
}

const convoy_tensor *convoy_state_at(const convoy_state *state, size_t index, const char **name) {
    if (index >= state->count)
        return NULL;
    if (name)
        *name = state->tensors[index].name + strlen(state->prefix);
    return &state->tensors[index].tensor;
}

const convoy_tensor *convoy_state_find(const convoy_state *state, const char *name) {
    char whole[TENSOR_NAME_SIZE];
    if (strlen(state->prefix) + strlen(name) >= sizeof whole)
        return NULL;
    stpcpy(stpcpy(whole, state->prefix), name);
    return tensors_find(state->tensors, state->count, whole);
}

convoy_status tensors_drain(const convoy_parameter *tensors, size_t count, struct error *error) {
    const convoy_tensor *last = NULL;
    for (size_t i = 0; i < count; i++) {
        const convoy_tensor *tensor = &tensors[i].tensor;
        if (!on_device(tensor) || (last && last->stream == tensor->stream))
            continue;
        if (gpu->drain(tensor->stream, error))
            return error->status;
        last = tensor;
    }
    return CONVOY_OK;
}

convoy_status list_copy_out(const convoy_state *view, const convoy_parameter *targets, size_t count, bool all,
                            struct error *error) {
    struct copy *copies = calloc(count + 1, sizeof *copies);
    convoy_status status = copies ? CONVOY_OK : fail_memory(error);
    for (size_t i = 0; !status && i < count; i++) {
        const convoy_tensor *to = &targets[i].tensor, *from = convoy_state_find(view, targets[i].name);
        if (from ? !tensor_alike(from, to) : all)
            status = fail(error, CONVOY_MISMATCH, "the state has no \"%s\" of that type and shape",
                          targets[i].name);
        else if (from)
            copies[i] = (struct copy){to->data, from->data, tensor_bytes(from), on_device(to)};
    }
    if (!status && (tensors_drain(targets, count, error) || copy_all(copies, count, NULL, NULL, error)))
        status = error->status;
    free(copies);
    return status;
}

convoy_status convoy_state_get_all(const convoy_state *state, const convoy_parameter *tensors, size_t count) {
    struct error error;
    for (size_t i = 0; i < count; i++) {
        const char *name = tensors[i].name;
        if (!name || tensor_check(&tensors[i].tensor, name, &error) ||
            device_check(&tensors[i].tensor, name, &error))
            return CONVOY_INVALID;
    }
    return list_copy_out(state, tensors, count, true, &error);
}
