/* `convoy status`, `convoy drain` and `convoy kill`. */
#include "cli/cli.h"

#include "base/clock.h"
#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#define COMMON_HELP                                                                                          \
    "  --lighthouse HOST:PORT  The lighthouse (CONVOY_LIGHTHOUSE; " DEFAULT_LIGHTHOUSE ")\n"                 \
    "  --job NAME              The job (CONVOY_JOB; all jobs)\n"

enum { DRAIN_POLL_MS = 50 };

struct query {
    const char *lighthouse, *job;
    bool flag; /* The command's own: --json or --no-wait. */
};

static struct query parse_query(int count, char **arguments, const char *flag) {
    const struct option options[] = {{"lighthouse", required_argument, NULL, 'l'},
                                     {"job", required_argument, NULL, 'j'},
                                     {"help", no_argument, NULL, 'h'},
                                     {flag, no_argument, NULL, 'f'},
                                     {0}};
    struct query query = {environment_or("CONVOY_LIGHTHOUSE", DEFAULT_LIGHTHOUSE),
                          environment_or("CONVOY_JOB", "")};
    for (int option; (option = next_option(count, arguments, options, false)) != -1;)
        if (option == 'f')
            query.flag = true;
        else
            *(option == 'l' ? &query.lighthouse : &query.job) = optarg;
    return query;
}

static void print_job(const json_t *job) {
    const char *waiting = text_at(job, "waiting_for");
    printf("job %s: %s, step %lld%s%s\n", text_at(job, "name"), text_at(job, "state"), number_at(job, "step"),
           *waiting ? "; waiting for " : "", waiting);
    size_t index = 0, width = strlen("REPLICA");
    const json_t *replica = NULL;
    json_array_foreach(json_object_get(job, "replicas"), index, replica)
        width = MAX(width, strlen(text_at(replica, "name")));
    if (*text_at(job, "slowest"))
        printf("  %.3g steps/s; %.1f s lost to failures; %s is slowest\n",
               json_number_value(json_object_get(job, "steps_per_second")),
               (double)number_at(job, "lost_ms") / 1000, text_at(job, "slowest"));
    printf("  %-*s  %-10s  %10s  %5s  %s\n", (int)width, "REPLICA", "STATE", "STEP", "RANKS", "LAST HEARD");
    json_array_foreach(json_object_get(job, "replicas"), index, replica)
        printf("  %-*s  %-10s  %10lld  %5lld  %.1f s ago\n", (int)width, text_at(replica, "name"),
               text_at(replica, "state"), number_at(replica, "step"), number_at(replica, "ranks"),
               (double)number_at(replica, "heartbeat_age_ms") / 1000);
}

static int show_status(int count, char **arguments) {
    struct query query = parse_query(count, arguments, "json");
    if (optind < count)
        return usage_error("status takes no argument, but got \"%s\"", arguments[optind]);
    struct error error;
    json_t *status = NULL;
    if (ask_lighthouse(query.lighthouse, query.job, "", false, &status, &error))
        return report_error(&error);
    const json_t *jobs = json_object_get(status, "jobs");
    if (query.flag) {
        print_json(status);
    } else if (!json_array_size(jobs)) {
        printf("The lighthouse at %s knows of no job%s%s.\n", query.lighthouse, *query.job ? " named " : "",
               query.job);
    }
    for (size_t i = 0; !query.flag && i < json_array_size(jobs); i++)
        print_job(json_array_get(jobs, i));
    json_decref(status);
    return EXIT_SUCCESS;
}

static int drain(int count, char **arguments) {
    struct query query = parse_query(count, arguments, "no-wait");
    if (optind != count - 1 || !*arguments[optind])
        return usage_error("drain takes the name of one replica");
    const char *name = arguments[optind];
    struct error error;
    for (bool first = true, leaving = true; leaving && (first || !query.flag); first = false) {
        json_t *status = NULL;
        clock_sleep_ms(first ? 0 : DRAIN_POLL_MS);
        if (ask_lighthouse(query.lighthouse, query.job, first ? name : "", false, &status, &error))
            return report_error(&error);
        leaving = status_has(status, name, "leaving");
        json_decref(status);
    }
    printf(query.flag ? "%s will leave after its step.\n" : "%s has left.\n", name);
    return EXIT_SUCCESS;
}

static int kill_replica(int count, char **arguments) {
    struct query query = parse_query(count, arguments, NULL);
    if (optind != count - 1 || !*arguments[optind])
        return usage_error("kill takes the name of one replica");
    struct error error;
    json_t *status = NULL;
    if (ask_lighthouse(query.lighthouse, query.job, arguments[optind], true, &status, &error))
        return report_error(&error);
    json_decref(status);
    printf("%s was told to stop.\n", arguments[optind]);
    return EXIT_SUCCESS;
}

const struct command kill_command = {
    "kill", "Put a replica out at once, and fail its training loop",
    "Usage: convoy kill [OPTIONS] REPLICA\n\n"
    "The others go on as after a crash. Its launcher may restart it.\n\n" COMMON_HELP,
    kill_replica};

const struct command status_command = {
    "status", "Show the jobs of a lighthouse",
    "Usage: convoy status [OPTIONS]\n\n" COMMON_HELP "  --json                  Print JSON\n", show_status};

const struct command drain_command = {"drain", "Have a replica leave without losing a step",
                                      "Usage: convoy drain [OPTIONS] REPLICA\n\n"
                                      "The replica leaves once its step has committed.\n\n" COMMON_HELP
                                      "  --no-wait               Return before it has left\n",
                                      drain};
