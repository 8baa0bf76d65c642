/* What the commands of the `convoy` program share. */
#ifndef CLI_CLI_H
#define CLI_CLI_H

#include "base/alloc.h"
#include "base/json.h"
#include "base/log.h"

#define DEFAULT_LIGHTHOUSE "127.0.0.1:29510"

enum { EXIT_USAGE = 2 };

struct command {
    const char *name, *summary, *help;
    int (*run)(int count, char **arguments);
};

extern const struct command lighthouse_command, run_command, status_command, drain_command, kill_command,
    checkpoint_command, schedule_command;

/* These print to standard error, and return the exit status. */
int usage_error(const char *format, ...) PRINTF_LIKE(1);
int report_error(const struct error *error);

struct option;
/* getopt_long, with --help and errors taken care of: it exits for those. It stops at the first argument that
 * is no option, if `in_order`. */
int next_option(int count, char **arguments, const struct option *options, bool in_order);

/* Reads `optarg`, or exits. */
uint64_t parse_number(const char *option, uint64_t least, uint64_t most);

/* The variable's value, or `otherwise` if it is unset or empty. */
const char *environment_or(const char *variable, const char *otherwise);

/* ask.c. Sends a command to a lighthouse and gives its status. `job` may be empty, and so may `replica`,
 * which is otherwise drained or killed. */
convoy_status ask_lighthouse(const char *lighthouse, const char *job, const char *replica, bool kill,
                             json_t **status, struct error *error);

/* Whether a status shows a replica of this name in this state. */
bool status_has(const json_t *status, const char *replica, const char *state);

static inline void print_json(const json_t *json) {
    json_dumpf(json, stdout, 0);
    putchar('\n');
}

#endif
