#include "cli/cli.h"

#include "base/clock.h"
#include "base/token.h"
#include "transport/rpc.h"
#include "transport/tcp.h"
#include <stdlib.h>
#include <string.h>

enum { PATIENCE_MS = 3000 };

static convoy_status read_answer(const struct rpc_event *event, json_t **status, struct error *error) {
    const char *problem = "it is no answer";
    Wire__Quorum *stray = NULL;
    Wire__Order *order = wire_read_order(event->data, event->size, &stray, &problem);
    wire_free(stray);
    const Wire__Answer *answer = order && order->body_case == WIRE__ORDER__BODY_ANSWER ? order->answer : NULL;
    convoy_status result = CONVOY_OK;
    if (answer && *answer->error)
        result = fail(error, CONVOY_INVALID, "%s", answer->error);
    else if (!answer || !(*status = json_loads(answer->json, 0, NULL)))
        result = fail(error, CONVOY_CORRUPT, "cannot use the lighthouse's reply: %s",
                      problem ? problem : "it is no status");
    wire_free(order);
    return result;
}

static convoy_status exchange(struct rpc_loop *loop, const struct address *address, const struct trust *trust,
                              Wire__Command *command, json_t **status, struct error *error) {
    struct rpc_stream *stream = rpc_connect(loop, address, trust);
    if (!stream)
        return fail_memory(error);
    rpc_send(stream, wire_pack(&(&(Wire__Request)WIRE_REQUEST(COMMAND, command, command))->base));
    struct rpc_event event = rpc_next(loop, clock_ms() + PATIENCE_MS);
    char text[ADDRESS_TEXT_SIZE];
    address_format(address, text);
    if (event.kind == RPC_MESSAGE)
        return read_answer(&event, status, error);
    if (event.denied)
        return fail(error, CONVOY_DENIED,
                    "the lighthouse at %s refused the token; set CONVOY_TOKEN to the one that it uses", text);
    if (event.kind == RPC_CLOSED && rpc_tls_trouble(&event))
        return fail(error, CONVOY_DENIED, "no TLS with the lighthouse at %s; check CONVOY_TLS_CA: %s", text,
                    rpc_tls_trouble(&event));
    return fail(error, CONVOY_UNREACHABLE, "what listens at %s did not answer as a lighthouse%s", text,
                trust->certificates ? "" : "; if it uses TLS, set CONVOY_TLS_CA");
}

convoy_status ask_lighthouse(const char *lighthouse, const char *job, const char *replica, bool kill,
                             json_t **status, struct error *error) {
    struct address_list choices;
    struct address remote, local;
    if (address_resolve(lighthouse, &choices, error) ||
        tcp_probe(&choices, PATIENCE_MS, &remote, &local, error))
        return fail(error, error->status, "cannot reach the lighthouse: %s", error->text);
    Wire__Command command = WIRE__COMMAND__INIT;
    command.job = job;
    command.replica = replica;
    command.kill = kill;
    struct trust trust = {.name = lighthouse};
    char *token = NULL;
    struct rpc_loop *loop = NULL;
    bool failed = token_load(NULL, &token, error) || rpc_loop_create(token, &loop, error) ||
                  certificates_load(environment_or("CONVOY_TLS_CA", NULL), &trust.certificates, error) ||
                  exchange(loop, &remote, &trust, &command, status, error);
    rpc_loop_destroy(loop);
    free(token);
    free(trust.certificates);
    return failed ? error->status : CONVOY_OK;
}

bool status_has(const json_t *status, const char *name, const char *state) {
    size_t i = 0, j = 0;
    const json_t *job = NULL, *replica = NULL;
    json_array_foreach(json_object_get(status, "jobs"), i, job) {
        json_array_foreach(json_object_get(job, "replicas"), j, replica) {
            if (!strcmp(text_at(replica, "name"), name) && !strcmp(text_at(replica, "state"), state))
                return true;
        }
    }
    return false;
}
