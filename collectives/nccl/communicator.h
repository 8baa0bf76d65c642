/* The lifetime of NCCL's communicators, none of which ever blocks. */
#ifndef COLLECTIVES_NCCL_COMMUNICATOR_H
#define COLLECTIVES_NCCL_COMMUNICATOR_H

#include "collectives/carried/carrier.h"
#include <nccl.h>

/* It outlives its group if it is sound, so that the next one can be shrunk out of it. */
struct communicator {
    const atomic_bool *stop;
    ncclComm_t handle;
    ncclComm_t child; /* NCCL's own thread writes it. */
    uint64_t group;
    uint32_t rank, size;
    bool unsound; /* A call on it has failed, or is not known to have ended. */
};

/* NCCL is not safe to abort while another thread is inside it, so every call is made between these. */
void nccl_enter(void);
ncclResult_t nccl_leave(ncclResult_t result);
#define NCCL(call) (nccl_enter(), nccl_leave(call))

convoy_status nccl_check_host(struct error *error);

/* Takes what a call returned, and waits until NCCL has carried it out or queued it. */
convoy_status communicator_settle(struct communicator *communicator, ncclResult_t result, uint64_t timeout_ms,
                                  struct error *error);
convoy_status communicator_meet(struct communicator *communicator, struct meeting *meeting,
                                struct error *error);
/* Ends its kernels if it is `busy`. */
void communicator_halt(struct communicator *communicator, bool busy, uint64_t timeout_ms);
void communicator_drop(struct communicator *communicator);

#endif
