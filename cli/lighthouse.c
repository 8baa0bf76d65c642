/* `convoy lighthouse`. */
#include "cli/cli.h"

#include "base/secret.h"
#include "base/thread.h"
#include "lighthouse/service.h"
#include <getopt.h>
#include <stdlib.h>
#include <sys/resource.h>

#define DEFAULT_HTTP "127.0.0.1:29511"

static convoy_status resolve_first(const char *text, struct address *address, struct error *error) {
    struct address_list choices;
    if (address_resolve(text, &choices, error))
        return error->status;
    *address = choices.items[0];
    return CONVOY_OK;
}

/* Each process of each job holds a connection. */
static void allow_many_connections(void) {
    struct rlimit limit;
    if (!getrlimit(RLIMIT_NOFILE, &limit)) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static convoy_status start(const char *bind, const char *http, struct lighthouse_options options,
                           struct lighthouse **lighthouse, struct error *error) {
    struct address control, web;
    char text[ADDRESS_TEXT_SIZE];
    if (resolve_first(bind, &control, error) || resolve_first(http ? http : DEFAULT_HTTP, &web, error) ||
        lighthouse_start(&options, &control, lighthouse, error))
        return error->status;
    if (!lighthouse_serve_http(*lighthouse, &web, error))
        log_info(options.logger, "serving http://%s/status", address_format(&web, text));
    else if (http)
        return error->status;
    else
        log_warning(options.logger, "serving no HTTP: %s; choose an address with --http", error->text);
    log_info(options.logger, "listening on %s", address_format(&control, text));
    return CONVOY_OK;
}

static int serve(int count, char **arguments) {
    static const struct option options[] = {{"bind", required_argument, NULL, 'b'},
                                            {"http", required_argument, NULL, 'w'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    const char *bind = DEFAULT_LIGHTHOUSE, *http = NULL;
    for (int option; (option = next_option(count, arguments, options, false)) != -1;)
        *(option == 'b' ? &bind : &http) = optarg;
    if (optind < count)
        return usage_error("lighthouse takes no argument, but got \"%s\"", arguments[optind]);
    allow_many_connections();
    signal(SIGPIPE, SIG_IGN);
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &stops, NULL);

    struct logger logger = {.source = "lighthouse"};
    struct lighthouse *lighthouse = NULL;
    struct error error;
    char *token = NULL;
    bool failed = log_level_from_environment(&logger.level, &error) || token_load(NULL, &token, &error) ||
                  start(bind, http, (struct lighthouse_options){token, &logger}, &lighthouse, &error);
    while (!failed && sigwaitinfo(&stops, NULL) < 0) {
    }
    lighthouse_stop(lighthouse);
    free(token);
    return failed ? report_error(&error) : EXIT_SUCCESS;
}

const struct command lighthouse_command = {
    "lighthouse", "Serve jobs whose replicas run on many hosts",
    "Usage: convoy lighthouse [OPTIONS]\n\n"
    "Tracks which replicas are alive. It keeps nothing on disk, and can be restarted under a running job.\n"
    "Callers need its token: CONVOY_TOKEN, or else ~/.config/convoy/token, which is made on first use.\n\n"
    "  --bind HOST:PORT  Where replicas reach it (" DEFAULT_LIGHTHOUSE "; 0.0.0.0:29510 for other hosts)\n"
    "  --http HOST:PORT  Where it serves /health and /status (" DEFAULT_HTTP ")\n",
    serve};
