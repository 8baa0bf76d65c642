/* NCCL's double. Ranks talk through shared memory, so the death of one raises no error in the others.
 *
 * NCCL_DOUBLE_FAULT is a list of words, and NCCL_DOUBLE_AT the number of the all-reduce that the first two
 * spoil: garbage      this rank sends garbage and then reports an error, while its peers report success stall
 * this rank's kernel never ends, and nobody reports anything stuck-abort  ncclCommAbort and ncclCommRevoke
 * never end if a kernel is running no-shrink    ncclCommShrink fails */
#ifndef TESTS_DOUBLES_NCCL_DOUBLE_H
#define TESTS_DOUBLES_NCCL_DOUBLE_H

#include "tests/doubles/doubles.h"
#include <nccl.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { RANK_LIMIT = 8, RING_BYTES = 1 << 18, TRANSFER_LIMIT = 64 };

struct segment {
    atomic_int arrived;
    struct ring {
        atomic_size_t written, read;
        uint8_t bytes[RING_BYTES];
    } rings[RANK_LIMIT][RANK_LIMIT]; /* From, to. */
};

struct transfer {
    bool sends;
    int peer;
    uint8_t *data;
    size_t size;
};

/* Transfers that run together, and for a sum, what to do with them. */
struct kernel {
    ncclComm_t comm;
    CUstream stream;
    struct transfer transfers[TRANSFER_LIMIT];
    size_t transfer_count;
    enum { SOUND, GARBAGE, STALLED } fault;
    uint8_t *parts, *output; /* A part of `bytes` for each rank. */
    size_t bytes;
    ncclDataType_t type;
};

struct ncclComm {
    char name[NCCL_UNIQUE_ID_BYTES];
    int rank, size, shrinks;
    struct segment *segment;
    bool connected, revoked;
    int polls_left;         /* Until the call in progress has ended. */
    struct kernel deferred; /* Which that call queues only then. */
    ncclComm_t child, *child_place;
    atomic_bool ending;
    atomic_int running;
    _Atomic ncclResult_t failure;
};

bool has_fault(const char *name);
/* Checks that the communicator may be used. */
void require_ready(ncclComm_t comm);
void run_kernel(void *kernel);

/* Brackets every call. */
void enter(void);
ncclResult_t leave(ncclResult_t result);

#endif
