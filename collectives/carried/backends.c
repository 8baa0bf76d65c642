/* The back ends whose data a module carries. */
#include "collectives/carried/group.h"
#include "collectives/module.h"
#include <stdlib.h>
#include <string.h>

enum { QUIT_TIMEOUT_MS = 10000 };

static convoy_status find_carrier(const struct backend *backend, const void **carrier, struct error *error) {
    if (backend->on_device && device_open(NULL, error))
        return error->status;
    /* PyTorch exports the symbols of another Gloo, which must be kept out. Its NCCL is the one to use. */
    return module_load(backend->name, backend == &gloo_backend, carrier, error);
}

static convoy_status load_gloo(struct error *error) {
    return find_carrier(&gloo_backend, &(const void *){NULL}, error);
}

static convoy_status load_nccl(struct error *error) {
    return find_carrier(&nccl_backend, &(const void *){NULL}, error);
}

static void carried_unlisten(struct endpoint *base) {
    struct carried_endpoint *endpoint = (struct carried_endpoint *)base;
    worker_stop(endpoint->worker, QUIT_TIMEOUT_MS);
    if (endpoint->sockets)
        tcp_backend.unlisten(endpoint->sockets);
    free(endpoint);
}

static convoy_status carried_listen(const struct backend *backend, const struct address *host,
                                    struct endpoint **created, struct error *error) {
    struct carried_endpoint *endpoint = calloc(1, sizeof *endpoint);
    const void *carrier = NULL;
    if (!endpoint)
        return fail_memory(error);
    if (find_carrier(backend, &carrier, error) ||
        tcp_backend.listen(&tcp_backend, host, &endpoint->sockets, error) ||
        worker_start(carrier, backend->on_device ? gpu : NULL, &endpoint->worker, error)) {
        carried_unlisten(&endpoint->base);
        return error->status;
    }
    endpoint->base = *endpoint->sockets;
    endpoint->base.backend = backend;
    *created = &endpoint->base;
    return CONVOY_OK;
}

static convoy_status gloo_listen(const struct backend *backend, const struct address *host,
                                 struct endpoint **created, struct error *error) {
    const char *names = getenv("GLOO_SOCKET_IFNAME");
    if (!host || !names || !*names)
        return carried_listen(backend, host, created, error);
    char name[NAME_SIZE];
    struct address address;
    text_format(name, sizeof name, "%.*s", (int)strcspn(names, ","), names);
    if (address_of_interface(name, host->any.sa_family, &address, error))
        return fail(error, error->status, "GLOO_SOCKET_IFNAME: %s", error->text);
    return carried_listen(backend, &address, created, error);
}

const struct backend gloo_backend = {"gloo", false, load_gloo, gloo_listen, carried_unlisten, carried_open};
const struct backend nccl_backend = {"nccl", true, load_nccl, carried_listen, carried_unlisten, carried_open};
