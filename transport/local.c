#include "transport/local.h"

#include "transport/tcp.h"
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define PREFIX "convoy-link-"

static int make(const char *address, struct sockaddr_un *name, socklen_t *size) {
    *name = (struct sockaddr_un){AF_UNIX};
    snprintf(name->sun_path + 1, sizeof name->sun_path - 1, PREFIX "%s", address);
    *size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name->sun_path + 1));
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

int local_listen(const char *address) {
    struct sockaddr_un name;
    socklen_t size = 0;
    int listener = make(address, &name, &size);
    if (listener >= 0 && (bind(listener, (struct sockaddr *)&name, size) || listen(listener, SOMAXCONN)))
        tcp_close(&listener);
    return listener;
}

/* Anybody can take a name, so another user could stand in for a peer that is on another host. */
int local_dial(const char *address) {
    struct sockaddr_un name;
    struct ucred owner;
    socklen_t size = 0, owner_size = sizeof owner;
    int dialled = make(address, &name, &size);
    if (dialled >= 0 &&
        (connect(dialled, (struct sockaddr *)&name, size) ||
         getsockopt(dialled, SOL_SOCKET, SO_PEERCRED, &owner, &owner_size) || owner.uid != geteuid()))
        tcp_close(&dialled);
    return dialled;
}

bool local_is(int socket) {
    for (int end = 0; end < 2; end++) {
        struct sockaddr_un name = {0};
        socklen_t size = sizeof name;
        if (!(end ? getpeername(socket, (struct sockaddr *)&name, &size)
                  : getsockname(socket, (struct sockaddr *)&name, &size)) &&
            name.sun_family == AF_UNIX && !memcmp(name.sun_path, "\0" PREFIX, sizeof PREFIX))
            return true;
    }
    return false;
}

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

ssize_t send_with_descriptor(int socket, const void *bytes, size_t size, int descriptor) {
    union control control = {.bytes = ""};
    control.header = (struct cmsghdr){CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct msghdr message = {
        .msg_iov = &(struct iovec){(void *)bytes, size}, 1, &control, descriptor < 0 ? 0 : sizeof control};
    return sendmsg(socket, &message, MSG_NOSIGNAL);
}

ssize_t receive_with_descriptor(int socket, void *bytes, size_t size, int *descriptor) {
    union control control;
    /* With room for exactly one, or none, the system closes any others. */
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, size},
                             1,
                             &control,
                             descriptor && *descriptor < 0 ? CMSG_LEN(sizeof(int)) : 0};
    ssize_t count = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    if (descriptor && count >= 0 && message.msg_controllen >= CMSG_LEN(sizeof(int)) &&
        control.header.cmsg_type == SCM_RIGHTS)
        memcpy(descriptor, CMSG_DATA(&control.header), sizeof *descriptor);
    return count;
}
