/* Bare TCP between processes on loopback: the limit that measurements are set beside. */
#ifndef BENCH_RAW_H
#define BENCH_RAW_H

#include <stddef.h>

enum { RAW_LIMIT = 16 };

struct raw {
    int self, size;
    int sockets[RAW_LIMIT];
};

/* Forks into `size` connected processes, and returns in each. The first is the parent. */
struct raw raw_fork(int size);

/* Sends `out` bytes to each peer and receives `in` from each, peer after peer `stride` apart in the buffers.
 */
void raw_exchange(const struct raw *raw, const char *from, size_t out, char *to, size_t in, size_t stride);

void raw_barrier(const struct raw *raw);

#endif
