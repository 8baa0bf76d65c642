/* Collectives and their futures.
 *
 * Issue them between convoy_next_step and convoy_commit, the same ones in the same order on every
 * replica, also on a replica that was dealt no batches. Issuing never blocks, and transfers go on
 * unattended. Every member gets the same bits.
 *
 * Leave inputs untouched, and all buffers allocated, until convoy_commit returns. Results are
 * provisional until it returns CONVOY_OK. The failure of a peer is never an error here: it shows at
 * commit. A wrong argument returns CONVOY_INVALID and ends the loop.
 *
 * A step survives the loss of a replica if it used only all-reduces whose outputs overlap no input,
 * and read no result through a future. Otherwise such a loss discards it.
 *
 * Input and output are in the same memory, on every member. On the GPU, a collective runs on a stream of its
 * own after what was queued on its tensors' stream. docs/backends.md tells how NCCL differs from the others.
 */
#ifndef CONVOY_COLLECTIVES_H
#define CONVOY_COLLECTIVES_H

#include <convoy/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Owned by the manager, and valid until the next convoy_next_step or convoy_close. */
typedef struct convoy_future convoy_future;

/* Replicas that were dealt no batches take part in a reduction but change nothing.
 * f16 and bf16 are accumulated in f32 and rounded once. Integer sums wrap. NaN wins MIN and MAX. */
typedef enum convoy_reduction {
    CONVOY_SUM = 0,
    /* The sum divided by the step's total weight: its number of batches, unless convoy_set_weight says
     * otherwise. So pass the sum over your batches. Integers are rounded toward zero. */
    CONVOY_MEAN,
    CONVOY_MIN,
    CONVOY_MAX,
} convoy_reduction;

/* In all of these, `future` may be NULL, and members are numbered as in convoy_step. */

/* `output` is `input`, or does not overlap it. */
convoy_status convoy_allreduce(convoy_manager *manager, const convoy_tensor *input,
                               const convoy_tensor *output, convoy_reduction reduction,
                               convoy_future **future);
convoy_status convoy_broadcast(convoy_manager *manager, const convoy_tensor *tensor, uint32_t root,
                               convoy_future **future);
/* `output` holds one block per member. `input` may be this member's block of it. */
convoy_status convoy_allgather(convoy_manager *manager, const convoy_tensor *input,
                               const convoy_tensor *output, convoy_future **future);
/* `input` holds one block per member. `output` may be this member's block of it. */
convoy_status convoy_reduce_scatter(convoy_manager *manager, const convoy_tensor *input,
                                    const convoy_tensor *output, convoy_reduction reduction,
                                    convoy_future **future);
/* Both hold one block per member, and they do not overlap. */
convoy_status convoy_alltoall(convoy_manager *manager, const convoy_tensor *input,
                              const convoy_tensor *output, convoy_future **future);
/* Consecutive sends and receives run together, so their order among themselves cannot deadlock. */
convoy_status convoy_send(convoy_manager *manager, const convoy_tensor *input, uint32_t peer,
                          convoy_future **future);
convoy_status convoy_receive(convoy_manager *manager, const convoy_tensor *output, uint32_t peer,
                             convoy_future **future);

typedef enum convoy_collective_kind {
    CONVOY_ALLREDUCE = 0,
    CONVOY_BROADCAST,
    CONVOY_ALLGATHER,
    CONVOY_REDUCE_SCATTER,
    CONVOY_ALLTOALL,
    CONVOY_SEND,
    CONVOY_RECEIVE,
} convoy_collective_kind;

typedef enum convoy_scope {
    /* With the same rank of every other replica. */
    CONVOY_ACROSS_REPLICAS = 0,
    /* With the other ranks of this replica, which are then the members. A mean divides by their number.
     * Another replica's failure neither aborts nor replays it; its own failure is an error. */
    CONVOY_INSIDE_REPLICA,
} convoy_scope;

/* For a sum or mean of f32, f16 or bf16. It is added up in f32, and NaN and infinity come through as such. */
typedef enum convoy_compression {
    CONVOY_COMPRESS_NONE = 0,
    CONVOY_COMPRESS_BF16,
    /* A byte for each element, and a scale for each 128. */
    CONVOY_COMPRESS_INT8,
    CONVOY_COMPRESS_FP8, /* E4M3: coarser, but it keeps small values beside large ones. */
} convoy_compression;

typedef struct convoy_collective {
    convoy_collective_kind kind;
    convoy_scope scope;
    const convoy_tensor *input;  /* NULL for a receive. A broadcast reads it on the root only. */
    const convoy_tensor *output; /* NULL for a send. */
    convoy_reduction reduction;
    uint32_t peer;                  /* The root of a broadcast, or the other side of a send or receive. */
    convoy_compression compression; /* Of an all-reduce. Every member must give the same. */
    /* For error feedback, or NULL: f32 like the input, and zero at first. It is added to the input, and a
     * commit replaces it with what compression has lost. A discarded step leaves it as it was. */
    const convoy_tensor *residual;
} convoy_collective;

/* The general form of the calls above, and the way to reach the ranks inside a replica. */
convoy_status convoy_issue(convoy_manager *manager, const convoy_collective *collective,
                           convoy_future **future);

/* Blocks until the result is whole and normalised (CONVOY_OK), the step is lost (CONVOY_DISCARDED), or
 * `timeout_ms` has passed (CONVOY_PENDING; the collective goes on). A negative timeout leaves only the
 * manager's own. It waits through a regroup. With NCCL it returns once the collective is queued, and
 * makes the tensors' stream wait for the result. */
convoy_status convoy_future_wait(convoy_future *future, int64_t timeout_ms);

/* The same without blocking. */
convoy_status convoy_future_poll(convoy_future *future);

typedef void convoy_continuation(void *context, convoy_status status);

/* Calls `continuation` exactly once, with what a wait would return, on a thread of the manager and
 * before convoy_commit returns; after that, at once on this thread. It holds up other transfers while
 * it runs. It may call convoy_veto, but nothing that blocks. */
convoy_status convoy_future_then(convoy_future *future, convoy_continuation *continuation, void *context);

#ifdef __cplusplus
}
#endif
#endif
