/* `convoy run`: its options, its lighthouse and the replicas' environment. */
#include "cli/cli.h"

#include "base/bounds.h"
#include "base/token.h"
#include "cli/child.h"
#include "cli/supervise.h"
#include "lighthouse/service.h"
#include <getopt.h>
#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>

enum { VARIABLE_LIMIT = 8, VARIABLE_SIZE = 400, PREFIX_SIZE = NAME_SIZE - 8 };

static uint64_t parse_seconds(const char *option) {
    char *end = NULL;
    double seconds = strtod(optarg, &end);
    if (*end || !(seconds >= 0.001 && seconds <= 1e9))
        exit(usage_error("%s is \"%s\"; it must be a number of seconds, such as 2.5", option, optarg));
    return (uint64_t)(seconds * 1000);
}

static void parse_launch(int count, char **arguments, struct launch *launch) {
    static const struct option options[] = {{"replicas", required_argument, NULL, 'n'},
                                            {"ranks", required_argument, NULL, 'k'},
                                            {"lighthouse", required_argument, NULL, 'l'},
                                            {"job", required_argument, NULL, 'j'},
                                            {"name", required_argument, NULL, 'p'},
                                            {"max-restarts", required_argument, NULL, 'r'},
                                            {"kill-every", required_argument, NULL, 'e'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    for (int option; (option = next_option(count, arguments, options, true)) != -1;)
        if (option == 'n')
            launch->replicas = parse_number("--replicas", 1, MAX_REPLICAS);
        else if (option == 'k')
            launch->ranks = parse_number("--ranks", 1, MAX_RANKS);
        else if (option == 'r')
            launch->max_restarts = parse_number("--max-restarts", 0, UINT32_MAX);
        else if (option == 'e')
            launch->kill_every_ms = parse_seconds("--kill-every");
        else
            *(option == 'l' ? &launch->lighthouse : option == 'j' ? &launch->job : &launch->prefix) = optarg;
    launch->command = arguments + optind;
    if (!launch->replicas || optind == count)
        exit(usage_error("run needs --replicas and a program, as in: convoy run --replicas 3 -- ./train"));
    if (!text_is_name(launch->job, NAME_SIZE) ||
        (launch->prefix && !text_is_name(launch->prefix, PREFIX_SIZE)))
        exit(usage_error("--job and --name must be printable UTF-8 of at most %d and %d bytes", NAME_SIZE - 1,
                         PREFIX_SIZE - 1));
    if (!launch->lighthouse && environment_or("CONVOY_TLS_CA", NULL))
        exit(usage_error("CONVOY_TLS_CA is set, but the lighthouse that run starts has no TLS; name one with "
                         "--lighthouse"));
    if (launch->kill_every_ms && launch->replicas < 2)
        exit(usage_error("--kill-every needs two replicas or more: one must be left to heal from"));
}

/* At the usual port if it can, so that `convoy status` finds it without being told. */
static convoy_status start_own_lighthouse(const struct logger *logger, struct lighthouse **lighthouse,
                                          char text[ADDRESS_TEXT_SIZE], struct error *error) {
    struct address address;
    char *token = NULL;
    if (address_parse(DEFAULT_LIGHTHOUSE, &address, error) || token_load(NULL, &token, error))
        return error->status;
    struct lighthouse_options options = {token, logger, .is_first = true};
    convoy_status status = lighthouse_start(&options, &address, lighthouse, error);
    if (status) {
        lighthouse_stop(*lighthouse);
        address_set_port(&address, 0);
        status = lighthouse_start(&options, &address, lighthouse, error);
    }
    free(token);
    address_format(&address, text);
    if (!status)
        log_info(logger, "listening on %s", text);
    return status;
}

struct variables {
    char texts[VARIABLE_LIMIT][VARIABLE_SIZE];
    char *list[VARIABLE_LIMIT + 1];
    size_t count;
};

static char *new_variable(struct variables *variables) {
    variables->list[variables->count] = variables->texts[variables->count];
    return variables->list[variables->count++];
}

static void describe_job(const struct launch *launch, struct variables *variables) {
    text_format(new_variable(variables), VARIABLE_SIZE, "CONVOY_LIGHTHOUSE=%s", launch->lighthouse);
    text_format(new_variable(variables), VARIABLE_SIZE, "CONVOY_JOB=%s", launch->job);
    text_format(new_variable(variables), VARIABLE_SIZE, "WORLD_SIZE=%" PRIu64, launch->ranks);
    if (!getenv("CONVOY_START_REPLICAS"))
        text_format(new_variable(variables), VARIABLE_SIZE, "CONVOY_START_REPLICAS=%" PRIu64,
                    launch->replicas);
    if (!getenv("PYTHONUNBUFFERED"))
        text_format(new_variable(variables), VARIABLE_SIZE, "PYTHONUNBUFFERED=1");
    /* Or each process would start a thread for every core. */
    cpu_set_t cores;
    if (!getenv("OMP_NUM_THREADS") && !sched_getaffinity(0, sizeof cores, &cores))
        text_format(new_variable(variables), VARIABLE_SIZE, "OMP_NUM_THREADS=%" PRIu64,
                    MAX(1, (uint64_t)CPU_COUNT(&cores) / (launch->replicas * launch->ranks)));
}

static int run(int count, char **arguments) {
    struct logger logger = {.source = "convoy run"}, lighthouse_logger = {.source = "lighthouse"};
    struct variables variables = {0};
    struct launch launch = {.variables = variables.list,
                            .lighthouse = environment_or("CONVOY_LIGHTHOUSE", NULL),
                            .job = environment_or("CONVOY_JOB", "default"),
                            .ranks = 1,
                            .max_restarts = 8,
                            .logger = &logger};
    parse_launch(count, arguments, &launch);
    setvbuf(stderr, NULL, _IOLBF, 0);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL);
    sigset_t signals = supervised_signals();
    sigprocmask(SIG_BLOCK, &signals, NULL);
    struct error error;
    struct address_list choices;
    if (logger_configure(&logger, &error) || logger_configure(&lighthouse_logger, &error) ||
        guardian_start(&error) || (launch.lighthouse && address_resolve(launch.lighthouse, &choices, &error)))
        return report_error(&error);

    char address[ADDRESS_TEXT_SIZE], unique[NAME_SIZE];
    struct lighthouse *lighthouse = NULL;
    launch.owns_lighthouse = !launch.lighthouse;
    text_process_name(unique); /* Launchers on other hosts may add replicas to the same job. */
    launch.prefix = launch.prefix ? launch.prefix : launch.owns_lighthouse ? "replica" : unique;
    launch.lighthouse = launch.owns_lighthouse ? address : launch.lighthouse;
    bool failed =
        launch.owns_lighthouse && start_own_lighthouse(&lighthouse_logger, &lighthouse, address, &error);
    if (!failed)
        describe_job(&launch, &variables);
    int status = failed ? report_error(&error) : supervise(&launch);
    lighthouse_stop(lighthouse);
    return status;
}

const struct command run_command = {
    "run", "Launch replicas on this host, and restart those that die",
    "Usage: convoy run --replicas N [OPTIONS] -- PROGRAM [ARGUMENTS]\n\n"
    "Runs PROGRAM once for each rank of each replica, and restarts replicas that fail.\n\n"
    "  --replicas N            How many replicas\n"
    "  --ranks K               Processes in each replica (1)\n"
    "  --lighthouse HOST:PORT  The lighthouse (CONVOY_LIGHTHOUSE; else it starts one)\n"
    "  --job NAME              The job (CONVOY_JOB; \"default\")\n"
    "  --name PREFIX           Call the replicas PREFIX-0, PREFIX-1 and so on\n"
    "  --max-restarts N        Give up on a replica after this many restarts in a row (8)\n"
    "  --kill-every SECONDS    Rehearse failures: kill a random replica this often\n",
    run};
