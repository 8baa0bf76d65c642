#include "bench/raw.h"

#include "base/alloc.h"
#include "transport/tcp.h"
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

struct raw raw_fork(int size) {
    static int ends[RAW_LIMIT][RAW_LIMIT];
    struct address address;
    struct error error;
    int listener = address_parse("127.0.0.1:0", &address, &error) ? -1 : tcp_listen(&address, &error);
    for (int a = 0; a < size; a++)
        for (int b = 0; b < a; b++) {
            ends[a][b] = tcp_dial(&address);
            poll(&(struct pollfd){listener, POLLIN}, 1, 1000);
            if ((ends[b][a] = tcp_accept(listener)) < 0)
                err(1, "cannot connect over loopback");
        }
    tcp_close(&listener);
    struct raw raw = {.self = size - 1, .size = size};
    while (raw.self > 0 && fork() != 0)
        raw.self--;
    for (int a = 0; a < size; a++)
        for (int b = 0; b < size; b++)
            if (a == raw.self)
                raw.sockets[b] = a == b ? -1 : ends[a][b];
            else if (a != b)
                close(ends[a][b]);
    return raw;
}

static bool count_moved(ssize_t count, size_t *done) {
    if (count == 0 || (count < 0 && errno != EAGAIN))
        errx(1, "a peer has gone");
    *done += count > 0 ? (size_t)count : 0;
    return count > 0;
}

void raw_exchange(const struct raw *raw, const char *from, size_t out, char *to, size_t in, size_t stride) {
    size_t sent[RAW_LIMIT] = {0}, received[RAW_LIMIT] = {0};
    for (bool busy = true; busy;) {
        bool moved = busy = false;
        for (int i = 0; i < raw->size; i++)
            if (i != raw->self && sent[i] < out)
                moved |= count_moved(send(raw->sockets[i], from + i * stride + sent[i],
                                          MIN(out - sent[i], 256 * KIB), MSG_NOSIGNAL),
                                     &sent[i]);
        for (int i = 0; i < raw->size; i++) {
            if (i != raw->self && received[i] < in)
                moved |= count_moved(
                    recv(raw->sockets[i], to + i * stride + received[i], in - received[i], 0), &received[i]);
            busy |= i != raw->self && (sent[i] < out || received[i] < in);
        }
        if (!moved)
            sched_yield();
    }
}

void raw_barrier(const struct raw *raw) {
    char out = 0, in = 0;
    raw_exchange(raw, &out, 1, &in, 1, 0);
}
