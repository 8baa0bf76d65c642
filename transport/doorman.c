#include "transport/doorman.h"

#include "base/alloc.h"
#include <grpc/support/alloc.h>
#include <grpc/support/sync.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <uthash.h>

/* gRPC stops accepting for good once it runs out of descriptors, so some are always kept free. */
enum { SPARE_DESCRIPTORS = 64 };

/* gRPC documents the argument GRPC_ARG_SOCKET_MUTATOR, but keeps its layout in socket_mutator.h, which it
 * does not install. The test of the limit on connections fails if that changes. */
struct socket_news {
    int descriptor;
    enum { DIALLED, LISTENING, ACCEPTED } use;
};

struct mutator_table {
    bool (*without_accepted)(int descriptor, struct doorman *doorman);
    int (*compare)(void *a, void *b);
    void (*destroy)(void *doorman);
    bool (*see)(const struct socket_news *news, struct doorman *doorman);
};

struct visitor {
    uint64_t number;
    char peer[ADDRESS_TEXT_SIZE];
    UT_hash_handle hh;
};

struct doorman {
    const struct mutator_table *table;
    gpr_refcount references;

    int limit;
    pthread_mutex_t lock; /* A leaf lock, for all that follows. */
    uint64_t seen;
    struct visitor *by_peer, *by_descriptor[DOORMAN_LIMIT];
};

/* As gRPC gives it: IPv4 stays so on an IPv6 socket. */
static bool peer_of(int descriptor, struct address *peer, char text[ADDRESS_TEXT_SIZE]) {
    *peer = (struct address){.size = sizeof peer->v6};
    if (getpeername(descriptor, &peer->any, &peer->size) ||
        (peer->any.sa_family != AF_INET && peer->any.sa_family != AF_INET6))
        return false;
    if (peer->any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&peer->v6.sin6_addr))
        *peer = (struct address){.v4 = {AF_INET, peer->v6.sin6_port, {peer->v6.sin6_addr.s6_addr32[3]}},
                                 sizeof peer->v4};
    address_format(peer, text);
    return true;
}

static void forget(struct doorman *doorman, struct visitor *visitor) {
    if (!visitor)
        return;
    HASH_DEL(doorman->by_peer, visitor);
    doorman->by_descriptor[visitor->number % DOORMAN_LIMIT] = NULL;
    free(visitor);
}

/* The system gives out the lowest descriptor that is free, so a high one means that many are open. */
static bool see(const struct socket_news *news, struct doorman *doorman) {
    if (news->use != ACCEPTED)
        return true;
    struct address peer;
    struct visitor *visitor = news->descriptor < doorman->limit ? calloc(1, sizeof *visitor) : NULL,
                   *same = NULL;
    if (!visitor || !peer_of(news->descriptor, &peer, visitor->peer)) {
        free(visitor);
        shutdown(news->descriptor, SHUT_RDWR);
        return true; /* False would close the listener. */
    }
    pthread_mutex_lock(&doorman->lock);
    forget(doorman, doorman->by_descriptor[news->descriptor]);
    HASH_FIND_STR(doorman->by_peer, visitor->peer, same);
    forget(doorman, same);
    visitor->number = ++doorman->seen * DOORMAN_LIMIT + (uint64_t)news->descriptor;
    doorman->by_descriptor[news->descriptor] = visitor;
    HASH_ADD_STR(doorman->by_peer, peer, visitor);
    pthread_mutex_unlock(&doorman->lock);
    return true;
}

static void *keep(void *doorman) {
    return doorman;
}

static void leave_alone(void *doorman) {
    (void)doorman;
}

static int compare(void *a, void *b) {
    return (a > b) - (a < b);
}

struct doorman *doorman_create(grpc_arg *argument) {
    static const struct mutator_table table = {NULL, compare, leave_alone, see};
    static const grpc_arg_pointer_vtable pointer = {keep, leave_alone, compare};
    struct doorman *doorman = calloc(1, sizeof *doorman);
    struct rlimit allowed = {0};
    if (!doorman)
        return NULL;
    getrlimit(RLIMIT_NOFILE, &allowed);
    doorman->table = &table;
    gpr_ref_init(&doorman->references, 1);
    doorman->limit = (int)MIN(allowed.rlim_cur - MIN(SPARE_DESCRIPTORS, allowed.rlim_cur / 2), DOORMAN_LIMIT);
    pthread_mutex_init(&doorman->lock, NULL);
    *argument = (grpc_arg){GRPC_ARG_POINTER, GRPC_ARG_SOCKET_MUTATOR, .value.pointer = {doorman, &pointer}};
    return doorman;
}

void doorman_destroy(struct doorman *doorman) {
    for (size_t i = 0; doorman && doorman->by_peer && i < DOORMAN_LIMIT; i++)
        forget(doorman, doorman->by_descriptor[i]);
    free(doorman);
}

uint64_t doorman_identify(struct doorman *doorman, grpc_call *call) {
    char *uri = grpc_call_get_peer(call), text[ADDRESS_TEXT_SIZE] = "";
    const char *end = strstr(uri, "%5D");
    if (end && !strncmp(uri, "ipv6:%5B", 8))
        text_format(text, sizeof text, "[%.*s]%s", (int)(end - uri - 8), uri + 8, end + 3);
    else if (!strncmp(uri, "ipv", 3))
        TEXT_COPY(text, uri + strlen("ipv4:"));
    gpr_free(uri);
    struct visitor *visitor = NULL;
    pthread_mutex_lock(&doorman->lock);
    HASH_FIND_STR(doorman->by_peer, text, visitor);
    uint64_t number = visitor ? visitor->number : 0;
    pthread_mutex_unlock(&doorman->lock);
    return number;
}

bool doorman_find(struct doorman *doorman, uint64_t connection, struct address *peer) {
    char text[ADDRESS_TEXT_SIZE];
    if (!peer_of((int)(connection % DOORMAN_LIMIT), peer, text))
        return false;
    pthread_mutex_lock(&doorman->lock);
    const struct visitor *visitor = doorman->by_descriptor[connection % DOORMAN_LIMIT];
    bool open = visitor && visitor->number == connection && !strcmp(visitor->peer, text);
    pthread_mutex_unlock(&doorman->lock);
    return open;
}
