#include "lighthouse/history.h"

#include "base/alloc.h"
#include <stdlib.h>
#include <string.h>

enum { RATE_SECONDS = 30 };

const struct event_traits event_kinds[EVENT_KINDS] = {
    [EVENT_QUORUM] = {"quorum", CONVOY_LOG_INFO},
    [EVENT_JOIN] = {"join", CONVOY_LOG_INFO},
    [EVENT_HEAL] = {"heal", CONVOY_LOG_INFO},
    [EVENT_LEAVE] = {"leave", CONVOY_LOG_INFO},
    [EVENT_FAILURE] = {"failure", CONVOY_LOG_WARNING},
    [EVENT_REPLAY] = {"replay", CONVOY_LOG_INFO},
    [EVENT_DISCARD] = {"discard", CONVOY_LOG_INFO},
    [EVENT_DIVERGENCE] = {"divergence", CONVOY_LOG_WARNING},
    [EVENT_FALLBACK] = {"fallback", CONVOY_LOG_WARNING},
    [EVENT_WAIT] = {"wait", CONVOY_LOG_INFO},
    [EVENT_END] = {"end", CONVOY_LOG_INFO},
};

void history_add(struct history *history, uint64_t now_ms, enum event_kind kind, const char *text) {
    size_t place = history->event_count++ % HISTORY_EVENTS;
    history->counts[kind]++;
    free(history->events[place].text);
    history->events[place].time_ms = now_ms;
    history->events[place].kind = kind;
    history->events[place].text = strdup(text);
}

static uint64_t sample_at(const struct history *history, uint64_t index) {
    return history->steps[index % HISTORY_SECONDS];
}

void history_sample(struct history *history, uint64_t now_ms, uint64_t steps) {
    if (history->sample_count && now_ms < history->sampled_ms + 1000)
        return;
    /* Neither the jump to where a run resumes nor a fall back is a rate. */
    uint64_t last = history->sample_count ? sample_at(history, history->sample_count - 1) : 0;
    if (!last || steps < last)
        history->sample_count = 0;
    history->sampled_ms = history->sample_count ? history->sampled_ms + 1000 : now_ms;
    history->steps[history->sample_count++ % HISTORY_SECONDS] = steps;
}

void history_fail(struct history *history, uint64_t since_ms) {
    if (!history->failing_since_ms)
        history->failing_since_ms = MAX(since_ms, history->recovered_ms);
}

static uint64_t lost_ms(const struct history *history, uint64_t now_ms) {
    return history->lost_ms + (history->failing_since_ms ? now_ms - history->failing_since_ms : 0);
}

void history_recover(struct history *history, uint64_t now_ms) {
    history->lost_ms = lost_ms(history, now_ms);
    history->failing_since_ms = 0;
    history->recovered_ms = now_ms;
}

void history_describe(const struct history *history, uint64_t now_ms, json_t *job) {
    json_t *counts = json_object(), *events = json_array(), *steps = json_array();
    for (size_t kind = 0; kind < EVENT_KINDS; kind++)
        json_object_set_new(counts, event_kinds[kind].name, json_integer((json_int_t)history->counts[kind]));
    for (uint64_t i = history->event_count - MIN(history->event_count, HISTORY_EVENTS);
         i < history->event_count; i++) {
        size_t place = i % HISTORY_EVENTS;
        json_array_append_new(events, json_pack("{s:I, s:s, s:s}", "age_ms",
                                                (json_int_t)(now_ms - history->events[place].time_ms), "kind",
                                                event_kinds[history->events[place].kind].name, "text",
                                                history->events[place].text));
    }
    uint64_t count = history->sample_count, span = count ? MIN(count - 1, RATE_SECONDS) : 0;
    for (uint64_t i = count - MIN(count, HISTORY_SECONDS); i < count; i++)
        json_array_append_new(steps, json_integer((json_int_t)sample_at(history, i)));
    double rate =
        span ? (double)(sample_at(history, count - 1) - sample_at(history, count - 1 - span)) / (double)span
             : 0;
    json_object_update_new(job, json_pack("{s:f, s:I, s:o, s:o, s:o}", "steps_per_second", rate, "lost_ms",
                                          (json_int_t)lost_ms(history, now_ms), "counts", counts, "events",
                                          events, "recent_steps", steps));
}

void history_free(struct history *history) {
    for (size_t i = 0; i < HISTORY_EVENTS; i++)
        free(history->events[i].text);
}
