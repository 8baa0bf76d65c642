#include "transport/doorman.h"

#include "base/alloc.h"
#include "transport/tcp.h"
#include <errno.h>
#include <grpc/support/alloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <uthash.h>

enum { CONNECTION_LIMIT = 65536, SPARE_DESCRIPTORS = 64 /* For the dashboard. */ };

struct visitor {
    uint64_t number;
    char peer[ADDRESS_TEXT_SIZE];
    UT_hash_handle hh;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* A leaf lock, for the two lines below. */
static uint64_t seen;
static struct visitor *by_peer, *by_descriptor[CONNECTION_LIMIT];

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

static void forget(struct visitor *visitor) {
    if (!visitor)
        return;
    HASH_DEL(by_peer, visitor);
    by_descriptor[visitor->number % CONNECTION_LIMIT] = NULL;
    free(visitor);
}

/* The system gives out the lowest descriptor that is free, so a high one means that many are open. */
static bool is_within_limit(int descriptor) {
    struct rlimit allowed = {0};
    getrlimit(RLIMIT_NOFILE, &allowed);
    return descriptor <
           (int)MIN(allowed.rlim_cur - MIN(SPARE_DESCRIPTORS, allowed.rlim_cur / 2), CONNECTION_LIMIT);
}

static bool admit(int descriptor) {
    struct address peer;
    struct visitor *visitor = is_within_limit(descriptor) ? calloc(1, sizeof *visitor) : NULL, *same = NULL;
    if (!visitor || !peer_of(descriptor, &peer, visitor->peer)) {
        free(visitor);
        return false;
    }
    pthread_mutex_lock(&lock);
    forget(by_descriptor[descriptor]);
    HASH_FIND_STR(by_peer, visitor->peer, same);
    forget(same);
    visitor->number = ++seen * CONNECTION_LIMIT + (uint64_t)descriptor;
    by_descriptor[descriptor] = visitor;
    HASH_ADD_STR(by_peer, peer, visitor);
    pthread_mutex_unlock(&lock);
    return true;
}

__typeof__(system_accept) doorman_accept __asm__("__wrap_accept4");

/* After nearly any other error than EAGAIN, such as a lack of descriptors, gRPC never accepts again. */
int doorman_accept(int listener, struct sockaddr *peer, socklen_t *size, int flags) {
    for (socklen_t room = *size;; *size = room) {
        int accepted = system_accept(listener, peer, size, flags);
        if (accepted >= 0 && admit(accepted))
            return accepted;
        if (accepted < 0 && errno != ECONNABORTED && errno != EINTR) {
            errno = EAGAIN;
            return -1;
        }
        tcp_close(&accepted);
    }
}

uint64_t doorman_identify(grpc_call *call) {
    char *uri = grpc_call_get_peer(call), text[ADDRESS_TEXT_SIZE] = "";
    const char *end = strstr(uri, "%5D");
    if (end && !strncmp(uri, "ipv6:%5B", 8))
        text_format(text, sizeof text, "[%.*s]%s", (int)(end - uri - 8), uri + 8, end + 3);
    else if (!strncmp(uri, "ipv", 3))
        TEXT_COPY(text, uri + strlen("ipv4:"));
    gpr_free(uri);
    struct visitor *visitor = NULL;
    pthread_mutex_lock(&lock);
    HASH_FIND_STR(by_peer, text, visitor);
    uint64_t number = visitor ? visitor->number : 0;
    pthread_mutex_unlock(&lock);
    return number;
}

bool doorman_find(uint64_t connection, struct address *peer) {
    char text[ADDRESS_TEXT_SIZE];
    if (!peer_of((int)(connection % CONNECTION_LIMIT), peer, text))
        return false;
    pthread_mutex_lock(&lock);
    const struct visitor *visitor = by_descriptor[connection % CONNECTION_LIMIT];
    bool open = visitor && visitor->number == connection && !strcmp(visitor->peer, text);
    pthread_mutex_unlock(&lock);
    return open;
}
