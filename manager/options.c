#include "manager/options.h"

#include "base/alloc.h"
#include "base/token.h"
#include <stdlib.h>
#include <string.h>

/* Returns NULL for what is unset or empty. */
static const char *text_option(const char *given, const char *variable) {
    const char *text = given && *given ? given : getenv(variable);
    return text && *text ? text : NULL;
}

/* Leaves `*value` alone if the variable is unset. */
static convoy_status read_number(const char *variable, uint32_t *value, struct error *error) {
    const char *text = text_option(NULL, variable);
    uint64_t number = *value;
    if (text && (!text_to_number(text, &number) || number > UINT32_MAX))
        return fail(error, CONVOY_INVALID, "%s is \"%s\"; it must be a whole number below 2^32", variable,
                    text);
    *value = (uint32_t)number;
    return CONVOY_OK;
}

static convoy_status load_numbers(const convoy_options *options, struct config *config, struct error *error) {
    Wire__Settings *settings = &config->settings;
    const struct {
        const char *name, *variable;
        uint32_t *value, given, usual, least, most;
    } numbers[] = {
#define NUMBER(name, NAME, owner, ...) {#name, "CONVOY_" #NAME, &(owner)->name, options->name, __VA_ARGS__}
        NUMBER(batches_per_step, BATCHES_PER_STEP, settings, 0, 0, MAX_BATCHES_PER_STEP),
        NUMBER(min_replicas, MIN_REPLICAS, settings, 1, 1, MAX_REPLICAS),
        NUMBER(max_replicas, MAX_REPLICAS, settings, 0, 0, MAX_REPLICAS),
        NUMBER(heartbeat_timeout_ms, HEARTBEAT_TIMEOUT_MS, settings, 2000, MIN_HEARTBEAT_TIMEOUT_MS,
               UINT32_MAX),
        NUMBER(stall_timeout_ms, STALL_TIMEOUT_MS, settings, 60000, 1, UINT32_MAX),
        NUMBER(start_replicas, START_REPLICAS, config, 1, 1, MAX_REPLICAS),
        NUMBER(max_discards, MAX_DISCARDS, config, 50, 1, UINT32_MAX),
        NUMBER(connect_timeout_ms, CONNECT_TIMEOUT_MS, config, 20000, 1, UINT32_MAX),
        NUMBER(timeout_ms, TIMEOUT_MS, config, 30 * 60 * 1000, 1, UINT32_MAX),
        NUMBER(checkpoint_every, CHECKPOINT_EVERY, config, 0, 0, UINT32_MAX),
        NUMBER(checkpoint_seconds, CHECKPOINT_SECONDS, config, 0, 0, UINT32_MAX),
        NUMBER(checkpoint_keep, CHECKPOINT_KEEP, config, 3, 1, UINT32_MAX),
        NUMBER(skip_audit, SKIP_AUDIT, config, 0, 0, 1),
#undef NUMBER
    };
    for (size_t i = 0; i < LENGTH(numbers); i++) {
        uint32_t value = numbers[i].given;
        if (!value && read_number(numbers[i].variable, &value, error))
            return error->status;
        *numbers[i].value = value = value ? value : numbers[i].usual;
        if (value < numbers[i].least || value > numbers[i].most)
            return fail(error, CONVOY_INVALID, "%s (%s) is %u; it must be from %u to %u", numbers[i].name,
                        numbers[i].variable, value, numbers[i].least, numbers[i].most);
    }
    return CONVOY_OK;
}

static convoy_status check_together(const struct config *config, struct error *error) {
    const Wire__Settings *settings = &config->settings;
    if (settings->max_replicas && settings->max_replicas < settings->min_replicas)
        return fail(error, CONVOY_INVALID, "max_replicas (%u) is below min_replicas (%u)",
                    settings->max_replicas, settings->min_replicas);
    if (settings->stall_timeout_ms < settings->heartbeat_timeout_ms)
        return fail(error, CONVOY_INVALID, "stall_timeout_ms (%u) is below heartbeat_timeout_ms (%u)",
                    settings->stall_timeout_ms, settings->heartbeat_timeout_ms);
    if (config->timeout_ms <= settings->stall_timeout_ms)
        return fail(
            error, CONVOY_INVALID,
            "timeout_ms (%u) must be above stall_timeout_ms (%u), or one stuck replica ends all the others",
            config->timeout_ms, settings->stall_timeout_ms);
    if (!*config->lighthouse && (settings->min_replicas > 1 || settings->ranks > 1))
        return fail(error, CONVOY_INVALID,
                    "min_replicas (%u) and ranks (%u) must be 1 without a lighthouse; set CONVOY_LIGHTHOUSE",
                    settings->min_replicas, settings->ranks);
    return CONVOY_OK;
}

static convoy_status load_rank(const convoy_options *options, struct config *config, struct error *error) {
    static const char *const launchers[][2] = {{"RANK", "WORLD_SIZE"},
                                               {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
    uint32_t rank = options->rank, ranks = options->ranks;
    for (size_t i = 0; !ranks && i < LENGTH(launchers); i++)
        if (read_number(launchers[i][1], &ranks, error) ||
            (ranks && read_number(launchers[i][0], &rank, error)))
            return error->status;
    config->rank = rank;
    config->settings.ranks = ranks = MAX(ranks, 1);
    if (rank >= ranks || ranks > MAX_RANKS)
        return fail(error, CONVOY_INVALID,
                    "rank is %u and ranks is %u; rank must be below ranks, which is at most %d", rank, ranks,
                    MAX_RANKS);
    return CONVOY_OK;
}

static convoy_status copy_text(const char *what, const char *text, char *out, size_t size,
                               struct error *error) {
    if (text && !text_is_name(text, size))
        return fail(error, CONVOY_INVALID, "%s is \"%s\"; it must be printable UTF-8 of at most %zu bytes",
                    what, text, size - 1);
    text_format(out, size, "%s", text ? text : "");
    return CONVOY_OK;
}

static convoy_status load_names(const convoy_options *options, struct config *config, struct error *error) {
    const char *job = text_option(options->job, "CONVOY_JOB"),
               *backend = text_option(options->backend, "CONVOY_BACKEND");
    if (copy_text("lighthouse", text_option(options->lighthouse, "CONVOY_LIGHTHOUSE"), config->lighthouse,
                  sizeof config->lighthouse, error) ||
        copy_text("host", text_option(options->host, "CONVOY_HOST"), config->host, sizeof config->host,
                  error) ||
        copy_text("job", job ? job : "default", config->job, sizeof config->job, error) ||
        copy_text("replica", text_option(options->replica, "CONVOY_REPLICA"), config->replica,
                  sizeof config->replica, error) ||
        backend_find(backend ? backend : "socket", &config->backend, error))
        return error->status;
    config->settings.backend = config->backend->name;
    if (*config->replica && !*config->lighthouse)
        return fail(error, CONVOY_INVALID,
                    "replica %s has no lighthouse; set CONVOY_LIGHTHOUSE to its host:port", config->replica);
    if (!*config->replica && *config->lighthouse && config->settings.ranks > 1)
        return fail(error, CONVOY_INVALID,
                    "the %u ranks of a replica need a name in common; set CONVOY_REPLICA",
                    config->settings.ranks);
    if (!*config->replica)
        text_process_name(config->replica);
    return CONVOY_OK;
}

/* The path is made absolute, because the host may change its working folder later. */
static convoy_status load_store(const convoy_options *options, struct config *config, struct error *error) {
    const char *folder = text_option(options->checkpoint_dir, "CONVOY_CHECKPOINT_DIR");
    bool scheduled = config->checkpoint_every || config->checkpoint_seconds;
    if (!folder)
        return scheduled
                   ? fail(error, CONVOY_INVALID,
                          "checkpoint_every and checkpoint_seconds need a folder; set CONVOY_CHECKPOINT_DIR")
                   : CONVOY_OK;
    char path[PATH_MAX];
    if (store_prepare(folder, error))
        return error->status;
    if (!realpath(folder, path) || strlen(path) >= sizeof config->store)
        return fail(error, CONVOY_INVALID,
                    "the checkpoint folder's whole path must be shorter than %zu bytes",
                    sizeof config->store);
    memcpy(config->store, path, strlen(path) + 1);
    config->settings.has_store = true;
    config->checkpoint_seconds = scheduled ? config->checkpoint_seconds : 300;
    return CONVOY_OK;
}

static convoy_status load_tls(const convoy_options *options, struct config *config, struct error *error) {
    const char *chain = text_option(options->tls_cert, "CONVOY_TLS_CERT"),
               *key = text_option(options->tls_key, "CONVOY_TLS_KEY");
    config->trust.name = config->lighthouse;
    if (certificates_load(text_option(options->tls_ca, "CONVOY_TLS_CA"), &config->trust.certificates, error))
        return error->status;
    if (!config->trust.certificates)
        return chain || key ? fail(error, CONVOY_INVALID,
                                   "tls_cert and tls_key need tls_ca (CONVOY_TLS_CA), which turns TLS on")
                            : CONVOY_OK;
    return chain || key ? identity_load(chain, key, &config->identity, error)
                        : identity_generate(&config->identity, error);
}

/* A caller built against an older header passes less, and one built against a newer may pass more. */
static convoy_status copy_options(const convoy_options *given, convoy_options *options, struct error *error) {
    if (!given)
        return CONVOY_OK;
    if (given->size < offsetof(convoy_options, log_context) + sizeof(void *))
        return fail(error, CONVOY_INVALID, "options.size is %zu; set it to sizeof(convoy_options)",
                    given->size);
    memcpy(options, given, MIN(given->size, sizeof *options));
    for (size_t i = sizeof *options; i < given->size; i++)
        if (((const char *)given)[i])
            return fail(error, CONVOY_INVALID,
                        "an option is set that Convoy " CONVOY_VERSION " does not have");
    return CONVOY_OK;
}

convoy_status config_load(const convoy_options *given, struct config *config, struct logger *logger,
                          struct error *error) {
    convoy_options options = {0};
    convoy_status status = copy_options(given, &options, error);
    *logger =
        (struct logger){MIN(options.log_level, CONVOY_LOG_ERROR), options.log, options.log_context, "convoy"};
    wire__settings__init(&config->settings);
    config->settings.steps = options.steps;
    config->while_waiting = options.while_waiting;
    config->waiting_context = options.waiting_context;
    if (status || logger_configure(logger, error) || load_numbers(&options, config, error) ||
        load_rank(&options, config, error) || load_names(&options, config, error) ||
        check_together(config, error) || load_store(&options, config, error))
        return error->status;
    const char *trace_dir = text_option(options.trace_dir, "CONVOY_TRACE_DIR");
    if (trace_dir && !(config->trace_dir = strdup(trace_dir)))
        return fail_memory(error);
    if (*config->lighthouse &&
        (token_load(options.token, &config->token, error) || load_tls(&options, config, error)))
        return error->status;
    return CONVOY_OK;
}

void config_free(struct config *config) {
    free(config->token);
    free(config->trace_dir);
    free(config->trust.certificates);
    identity_free(&config->identity);
}
