/* What has happened to a job, for those who watch it. It takes bounded memory, and starts from zeros. */
#ifndef LIGHTHOUSE_HISTORY_H
#define LIGHTHOUSE_HISTORY_H

#include <convoy/types.h>
#include <jansson.h>

enum event_kind {
    EVENT_QUORUM,
    EVENT_JOIN,
    EVENT_HEAL,
    EVENT_LEAVE,
    EVENT_FAILURE,
    EVENT_REPLAY,
    EVENT_DISCARD,
    EVENT_DIVERGENCE,
    EVENT_FALLBACK,
    EVENT_WAIT,
    EVENT_END,
    EVENT_KINDS
};

extern const struct event_traits {
    const char *name;
    convoy_log_level level;
} event_kinds[EVENT_KINDS];

enum { HISTORY_EVENTS = 100, HISTORY_SECONDS = 120 };

struct history {
    struct {
        uint64_t time_ms;
        enum event_kind kind;
        char *text;
    } events[HISTORY_EVENTS];
    uint64_t event_count, counts[EVENT_KINDS];
    uint64_t steps[HISTORY_SECONDS], sample_count, sampled_ms;
    uint64_t lost_ms, failing_since_ms, recovered_ms;
};

void history_add(struct history *history, uint64_t now_ms, enum event_kind kind, const char *text);
/* Call it often. It keeps one value a second. */
void history_sample(struct history *history, uint64_t now_ms, uint64_t steps);
/* Time counts as lost from a failure until the next quorum. */
void history_fail(struct history *history, uint64_t since_ms);
void history_recover(struct history *history, uint64_t now_ms);
/* Adds its fields to a job's. */
void history_describe(const struct history *history, uint64_t now_ms, json_t *job);
void history_free(struct history *history);

#endif
