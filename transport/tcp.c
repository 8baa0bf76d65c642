#include "transport/tcp.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

static void switch_on(int socket, int level, int option) {
    int on = 1;
    setsockopt(socket, level, option, &on, sizeof on);
}

static int make_socket(const struct address *address) {
    int made = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (made >= 0)
        switch_on(made, IPPROTO_TCP, TCP_NODELAY); /* Accepted sockets inherit it. */
    return made;
}

void tcp_close(int *socket) {
    int cause = errno;
    if (*socket >= 0)
        close(*socket);
    *socket = -1;
    errno = cause;
}

int tcp_listen(struct address *address, struct error *error) {
    int listener = make_socket(address);
    if (listener >= 0)
        switch_on(listener, SOL_SOCKET, SO_REUSEADDR);
    if (listener < 0 || bind(listener, &address->any, address->size) || listen(listener, SOMAXCONN) ||
        getsockname(listener, &address->any, &address->size)) {
        const char *cause = strerror(errno);
        char text[ADDRESS_TEXT_SIZE];
        error_set(error, CONVOY_SYSTEM, "cannot listen on %s: %s", address_format(address, text), cause);
        tcp_close(&listener);
    }
    return listener;
}

int tcp_accept(int listener) {
    return system_accept(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

int tcp_dial(const struct address *address) {
    int dialled = make_socket(address);
    if (dialled >= 0 && connect(dialled, &address->any, address->size) && errno != EINPROGRESS)
        tcp_close(&dialled);
    return dialled;
}

bool tcp_unacknowledged(int socket) {
    struct tcp_info info;
    socklen_t size = sizeof info;
    return !getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) &&
           (info.tcpi_retransmits > 0 || info.tcpi_probes > 1);
}

/* Returns 0 or an errno. */
static int try_connect(const struct address *remote, int timeout_ms, struct address *local) {
    struct pollfd dialled = {.fd = tcp_dial(remote), .events = POLLOUT};
    if (dialled.fd < 0)
        return errno;
    int cause = ETIMEDOUT, ready = 0;
    socklen_t size = sizeof cause;
    do
        ready = poll(&dialled, 1, timeout_ms);
    while (ready < 0 && errno == EINTR);
    if (ready > 0)
        getsockopt(dialled.fd, SOL_SOCKET, SO_ERROR, &cause, &size);
    *local = (struct address){.size = sizeof local->v6};
    getsockname(dialled.fd, &local->any, &local->size);
    tcp_close(&dialled.fd);
    /* Dialling a closed port of this host now and then connects the socket to itself. */
    return !cause && address_equal(local, remote) ? ECONNREFUSED : cause;
}

convoy_status tcp_probe(const struct address_list *choices, int timeout_ms, struct address *remote,
                        struct address *local, struct error *error) {
    for (size_t i = 0; i < choices->count; i++) {
        *remote = choices->items[i];
        int cause = try_connect(remote, timeout_ms, local);
        if (!cause)
            return CONVOY_OK;
        char text[ADDRESS_TEXT_SIZE];
        error_set(error, CONVOY_UNREACHABLE, "cannot connect to %s: %s", address_format(remote, text),
                  strerror(cause));
    }
    return CONVOY_UNREACHABLE;
}
