/* Writes the steps in Chrome's trace format, which allows for a file that a crash has cut short. */
#include "manager/manager.h"

#include "base/file.h"
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <string.h>
#include <unistd.h>

enum track { TRACK_LOOP = 1, TRACK_ACROSS, TRACK_INSIDE };

static void put_name(const convoy_manager *manager, const char *kind, int track, const char *name) {
    json_t *event = json_pack("{s:s, s:s, s:i, s:i, s:{s:s}}", "ph", "M", "name", kind, "pid", manager->owner,
                              "tid", track, "args", "name", name);
    fputs(track ? ",\n" : "[", manager->trace.file);
    json_dumpf(event, manager->trace.file, 0);
    json_decref(event);
}

convoy_status trace_open(convoy_manager *manager, struct error *error) {
    const struct config *config = &manager->config;
    if (!config->trace_dir)
        return CONVOY_OK;
    char name[NAME_SIZE + 16], path[PATH_MAX];
    TEXT_COPY(name, config->replica);
    for (char *letter = name; *letter; letter++)
        *letter = isalnum((unsigned char)*letter) || *letter == '-' ? *letter : '_';
    snprintf(path, sizeof path, "%s/%s-rank%u-XXXXXX.json", config->trace_dir, name, config->rank);
    int file = folder_make(config->trace_dir, 0777) ? mkostemps(path, strlen(".json"), O_CLOEXEC) : -1;
    manager->trace.file = file < 0 ? NULL : fdopen(file, "w");
    if (!manager->trace.file)
        return fail(error, CONVOY_SYSTEM, "cannot write a trace in %s: %s", config->trace_dir,
                    strerror(errno));
    text_format(name, sizeof name, "%s, rank %u", config->replica, config->rank);
    put_name(manager, "process_name", 0, name);
    put_name(manager, "thread_name", TRACK_LOOP, "training loop");
    put_name(manager, "thread_name", TRACK_ACROSS, "across replicas");
    put_name(manager, "thread_name", TRACK_INSIDE, "inside the replica");
    fflush(manager->trace.file); /* Always, or a forked child would write the buffer again. */
    return CONVOY_OK;
}

void trace_close(convoy_manager *manager) {
    if (!manager->trace.file)
        return;
    fputs("]\n", manager->trace.file);
    if (ferror(manager->trace.file) | fclose(manager->trace.file))
        log_warning(&manager->logger, "the trace in %s is not whole", manager->config.trace_dir);
}

static void put_span(const convoy_manager *manager, enum track track, const char *name, uint64_t start_us,
                     uint64_t end_us) {
    fprintf(manager->trace.file,
            ",\n{\"ph\": \"X\", \"name\": \"%s\", \"pid\": %d, \"tid\": %d, \"ts\": %" PRIu64
            ", \"dur\": %" PRIu64 ", \"args\": {\"step\": %" PRIu64 "}}",
            name, (int)manager->owner, track, start_us, end_us - start_us, manager->step.index);
}

void trace_span(convoy_manager *manager, const char *name, uint64_t start_us) {
    if (!manager->trace.file)
        return;
    put_span(manager, TRACK_LOOP, name, start_us, clock_us());
    fflush(manager->trace.file);
}

/* The lane's thread no longer writes to the futures of a step that is over. */
static void put_collectives(const convoy_manager *manager, const struct lane *lane, enum track track) {
    for (size_t i = 0; i < lane->count; i++) {
        const convoy_future *future = lane->log[i];
        char name[SIGNATURE_TEXT_SIZE];
        if (future->began_us && future->ended_us >= future->began_us)
            put_span(manager, track, signature_name(&future->collective.signature, name), future->began_us,
                     future->ended_us);
    }
}

void trace_step(convoy_manager *manager, convoy_status outcome) {
    const struct trace *trace = &manager->trace;
    if (!trace->file)
        return;
    put_collectives(manager, &manager->across, TRACK_ACROSS);
    put_collectives(manager, &manager->inside, TRACK_INSIDE);
    put_span(manager, TRACK_LOOP, "next step", trace->asked_us, trace->entered_us);
    put_span(manager, TRACK_LOOP, "compute", trace->entered_us, trace->committing_us);
    trace_span(manager, outcome == CONVOY_OK ? "commit" : "discard", trace->committing_us);
}
