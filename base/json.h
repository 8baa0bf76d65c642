/* Small additions to Jansson. */
#ifndef BASE_JSON_H
#define BASE_JSON_H

#include <convoy/types.h>
#include <jansson.h>

/* "" if it is missing. */
static inline const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline long long number_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static inline json_t *shape_as_json(const convoy_tensor *tensor) {
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));
    return shape;
}

#endif
