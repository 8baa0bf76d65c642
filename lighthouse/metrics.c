/* Turns the status into Prometheus's text format. */
#include "lighthouse/web.h"

#include "base/alloc.h"
#include "base/json.h"
#include <stdlib.h>
#include <string.h>

static const struct metric {
    const char *name, *type, *help, *field;
    double scale;
    enum { OF_JOB, JOB_STATE, JOB_COUNTS, REPLICA_STATES, OF_REPLICA } shape;
} metrics[] = {
    {"job_step", "gauge", "Steps that the run has committed.", "step", 1},
    {"job_min_replicas", "gauge", "Replicas below which training waits.", "min_replicas", 1},
    {"job_lost_seconds_total", "counter", "Time from failures until the next quorum.", "lost_ms", 0.001},
    {"job_state", "gauge", "1 for the state that the job is in.", .shape = JOB_STATE},
    {"job_events_total", "counter", "Joins, failures, heals, discarded steps and other events.",
     .shape = JOB_COUNTS},
    {"job_replicas", "gauge", "Replicas in each state.", .shape = REPLICA_STATES},
    {"replica_step", "gauge", "Steps in the state that the replica holds.", "step", 1, OF_REPLICA},
    {"replica_step_seconds", "gauge", "Its longest recent step, without waits.", "step_ms", 0.001,
     OF_REPLICA},
    {"replica_heartbeat_age_seconds", "gauge", "Time since it was heard.", "heartbeat_age_ms", 0.001,
     OF_REPLICA},
};

static const char *const replica_states[] = {"training", "spare",  "healing", "regrouping",
                                             "joining",  "barred", "silent",  "leaving"};

/* Names have no control characters. */
static void put_label(FILE *out, char opening, const char *label, const char *value) {
    fprintf(out, "%c%s=\"", opening, label);
    for (; *value; value++)
        fprintf(out, "%s%c", *value == '"' || *value == '\\' ? "\\" : "", *value);
    fputc('"', out);
}

/* Prometheus keeps the label "job" for itself. */
static void put(FILE *out, const struct metric *metric, const json_t *job, const char *label,
                const char *text, double value) {
    fprintf(out, "convoy_%s", metric->name);
    put_label(out, '{', "convoy_job", text_at(job, "name"));
    if (label)
        put_label(out, ',', label, text);
    fprintf(out, "} %.15g\n", value);
}

static double value_of(const struct metric *metric, const json_t *object) {
    return json_number_value(json_object_get(object, metric->field)) * metric->scale;
}

static void put_replicas(FILE *out, const struct metric *metric, const json_t *job) {
    for (size_t state = 0; state < LENGTH(replica_states); state++) {
        size_t index = 0, count = 0;
        const json_t *replica = NULL;
        json_array_foreach(json_object_get(job, "replicas"), index, replica) {
            bool fits = !strcmp(text_at(replica, "state"), replica_states[state]);
            count += fits;
            if (fits && metric->shape == OF_REPLICA)
                put(out, metric, job, "replica", text_at(replica, "name"), value_of(metric, replica));
        }
        if (metric->shape == REPLICA_STATES)
            put(out, metric, job, "state", replica_states[state], (double)count);
    }
}

static void put_job(FILE *out, const struct metric *metric, const json_t *job) {
    const char *kind = NULL;
    json_t *count = NULL;
    if (metric->shape == OF_JOB)
        put(out, metric, job, NULL, NULL, value_of(metric, job));
    else if (metric->shape == JOB_STATE)
        put(out, metric, job, "state", text_at(job, "state"), 1);
    else if (metric->shape != JOB_COUNTS)
        put_replicas(out, metric, job);
    else
        json_object_foreach(json_object_get(job, "counts"), kind, count)
            put(out, metric, job, "kind", kind, json_number_value(count));
}

char *metrics_render(const json_t *status) {
    char *text = NULL;
    size_t size = 0, index = 0;
    FILE *out = open_memstream(&text, &size);
    /* A run that has finished stays in the status beside a new one of its name. Only the newer is counted. */
    json_t *jobs = json_object(), *job = NULL;
    const char *name = NULL;
    json_array_foreach(json_object_get(status, "jobs"), index, job)
        json_object_set(jobs, text_at(job, "name"), job);
    for (const struct metric *metric = metrics; out && metric < metrics + LENGTH(metrics); metric++) {
        fprintf(out, "# HELP convoy_%s %s\n# TYPE convoy_%s %s\n", metric->name, metric->help, metric->name,
                metric->type);
        json_object_foreach(jobs, name, job)
            put_job(out, metric, job);
    }
    json_decref(jobs);
    return out && !fclose(out) ? text : NULL;
}
