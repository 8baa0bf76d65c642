/* `convoy lighthouse`. */
#include "cli/cli.h"

#include "base/thread.h"
#include "base/token.h"
#include "lighthouse/web.h"
#include <getopt.h>
#include <stdlib.h>
#include <sys/resource.h>

#define DEFAULT_HTTP "127.0.0.1:29511"

struct service {
    const char *bind, *http, *chain_path, *key_path;
    bool serves_torchft;
    const char *torchft_flag; /* One that was given. */
    struct torchft_settings torchft;

    struct logger logger;
    struct identity identity;
    char *token;
    struct web web;
    struct http_server *server;
};

static void parse_service(int count, char **arguments, struct service *service) {
    static const struct option options[] = {{"bind", required_argument, NULL, 'b'},
                                            {"http", required_argument, NULL, 'w'},
                                            {"tls-cert", required_argument, NULL, 'c'},
                                            {"tls-key", required_argument, NULL, 'k'},
                                            {"log-json", no_argument, NULL, 'l'},
                                            {"torchft", no_argument, NULL, 't'},
                                            {"min_replicas", required_argument, NULL, 'M'},
                                            {"join_timeout_ms", required_argument, NULL, 'J'},
                                            {"heartbeat_timeout_ms", required_argument, NULL, 'H'},
                                            {"quorum_tick_ms", required_argument, NULL, 'Q'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    struct torchft_settings *torchft = &service->torchft;
    for (int option; (option = next_option(count, arguments, options, false)) != -1;)
        if (option == 'b' || option == 'w')
            *(option == 'b' ? &service->bind : &service->http) = optarg;
        else if (option == 'c' || option == 'k')
            *(option == 'c' ? &service->chain_path : &service->key_path) = optarg;
        else if (option == 'l' || option == 't')
            *(option == 'l' ? &service->logger.json : &service->serves_torchft) = true;
        else if (option == 'M')
            torchft->min_replicas = parse_number(service->torchft_flag = "--min_replicas", 0, UINT32_MAX);
        else if (option == 'J')
            torchft->join_timeout_ms =
                parse_number(service->torchft_flag = "--join_timeout_ms", 0, INT64_MAX);
        else if (option == 'H')
            torchft->heartbeat_timeout_ms =
                parse_number(service->torchft_flag = "--heartbeat_timeout_ms", 1, INT64_MAX);
        else
            parse_number(service->torchft_flag = "--quorum_tick_ms", 1, INT64_MAX);
    if (optind < count)
        exit(usage_error("lighthouse takes no argument, but got \"%s\"", arguments[optind]));
    if (service->torchft_flag && !service->serves_torchft)
        exit(usage_error(
            "%s is for stock torchft, and needs --torchft; Convoy's jobs bring their own settings",
            service->torchft_flag));
    if (service->serves_torchft && (service->chain_path || service->key_path))
        exit(usage_error("stock torchft cannot use TLS; give it a lighthouse of its own"));
}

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

static convoy_status start(struct service *service, struct error *error) {
    const struct logger *logger = &service->logger;
    struct address control, web;
    char text[ADDRESS_TEXT_SIZE];
    if (token_load(NULL, &service->token, error) ||
        identity_load(service->chain_path, service->key_path, &service->identity, error) ||
        resolve_first(service->bind, &control, error) ||
        resolve_first(service->http ? service->http : DEFAULT_HTTP, &web, error))
        return error->status;
    struct lighthouse_options options = {service->token, logger, false, &service->identity,
                                         service->serves_torchft ? &service->torchft : NULL};
    service->web.token = service->token;
    if (lighthouse_start(&options, &control, &service->web.lighthouse, error))
        return error->status;
    if (!http_server_start(&web, &service->identity, web_answer, &service->web, &service->server, error))
        log_info(logger, "the dashboard is at http%s://%s/", service->identity.key ? "s" : "",
                 address_format(&web, text));
    else if (service->http)
        return error->status;
    else
        log_warning(logger, "serving no dashboard: %s; choose an address with --http", error->text);
    if (service->serves_torchft)
        log_info(logger, "serving stock torchft too, to anybody who can reach this port");
    log_info(logger, "listening on %s", address_format(&control, text));
    return CONVOY_OK;
}

static int serve(int count, char **arguments) {
    struct service service = {DEFAULT_LIGHTHOUSE,
                              NULL,
                              environment_or("CONVOY_TLS_CERT", NULL),
                              environment_or("CONVOY_TLS_KEY", NULL),
                              .torchft = {1, 60000, 5000},
                              .logger.source = "lighthouse"};
    struct error error;
    if (logger_configure(&service.logger, &error))
        return report_error(&error);
    parse_service(count, arguments, &service);
    allow_many_connections();
    signal(SIGPIPE, SIG_IGN);
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &stops, NULL);

    bool failed = start(&service, &error);
    while (!failed && sigwaitinfo(&stops, NULL) < 0) {
    }
    http_server_stop(service.server);
    lighthouse_stop(service.web.lighthouse);
    identity_free(&service.identity);
    free(service.token);
    return failed ? report_error(&error) : EXIT_SUCCESS;
}

const struct command lighthouse_command = {
    "lighthouse", "Serve jobs whose replicas run on many hosts",
    "Usage: convoy lighthouse [OPTIONS]\n\n"
    "Tracks which replicas are alive. It keeps nothing on disk, and can be restarted under a running job.\n"
    "Callers need its token: CONVOY_TOKEN, or else ~/.config/convoy/token, which is made on first use.\n\n"
    "  --bind HOST:PORT  Where replicas reach it (" DEFAULT_LIGHTHOUSE "; 0.0.0.0:29510 for other hosts)\n"
    "  --http HOST:PORT  Where it serves the dashboard, /status, /metrics and /health (" DEFAULT_HTTP ")\n"
    "  --tls-cert FILE   Use TLS on both, with this certificate chain (CONVOY_TLS_CERT)\n"
    "  --tls-key FILE    And this key (CONVOY_TLS_KEY)\n"
    "  --log-json        Log lines of JSON (CONVOY_LOG_FORMAT=json)\n"
    "  --torchft         Serve one job of stock torchft too, which has no token. It takes torchft's flags:\n"
    "    --min_replicas N (1)  --join_timeout_ms MS (60000)  --heartbeat_timeout_ms MS (5000)\n"
    "    --quorum_tick_ms MS (ignored: it decides at once)\n",
    serve};
