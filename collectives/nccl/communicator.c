#include "collectives/nccl/communicator.h"

#include "base/clock.h"
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* The process may have loaded an older NCCL than the one that this was built with. */
#pragma weak ncclCommShrink
#pragma weak ncclCommRevoke

enum { OLDEST_VERSION = NCCL_VERSION(2, 26, 2), SPIN_US = 200, NAP_US = 100, SHRINK_LINK_TIMEOUTS = 3 };

struct card {
    enum { OFFERED, SHRUNK, REFUSED, NAMED } stage;
    uint32_t parent_rank;
    uint64_t parent; /* The group of the communicator that this member still has, or 0. */
    ncclUniqueId name;
};

_Static_assert(sizeof(struct card) <= CARD_BYTES, "a card must fit");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void nccl_enter(void) {
    pthread_mutex_lock(&lock);
}

ncclResult_t nccl_leave(ncclResult_t result) {
    pthread_mutex_unlock(&lock);
    return result;
}

convoy_status nccl_check_host(struct error *error) {
    int version = 0;
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (ncclGetVersion(&version) || version < OLDEST_VERSION)
        return fail(error, CONVOY_SYSTEM, "NCCL %d.%d.%d cannot abort safely; use 2.26.2 or later",
                    version / 10000, version / 100 % 100, version % 100);
    if (blocking && *blocking && strcmp(blocking, "0") != 0)
        return fail(error, CONVOY_INVALID,
                    "NCCL_COMM_BLOCKING would let a lost replica hang the others; unset it");
    return CONVOY_OK;
}

static convoy_status report(ncclResult_t result, struct error *error) {
    if (result == ncclSuccess)
        return CONVOY_OK;
    /* A new communicator cures a network error, but not a wrong setup, such as two ranks on one GPU. */
    bool lasts =
        result == ncclUnhandledCudaError || result == ncclInvalidArgument || result == ncclInvalidUsage;
    return fail(error, lasts ? CONVOY_SYSTEM : CONVOY_UNREACHABLE, "NCCL failed: %s. %s",
                ncclGetErrorString(result), ncclGetLastError(NULL));
}

static ncclResult_t state_of(ncclComm_t handle) {
    ncclResult_t state = ncclSuccess, result = NCCL(ncclCommGetAsyncError(handle, &state));
    return result ? result : state;
}

/* `stop` may be NULL. A shrink shows on the parent until NCCL has written the child. */
static convoy_status await(const struct communicator *communicator, bool shrinking, ncclResult_t result,
                           const atomic_bool *stop, uint64_t timeout_ms, struct error *error) {
    for (uint64_t start_us = clock_us(); result == ncclInProgress;) {
        ncclComm_t child = shrinking ? __atomic_load_n(&communicator->child, __ATOMIC_ACQUIRE) : NULL;
        result = state_of(child ? child : communicator->handle);
        result = shrinking && !child && result == ncclSuccess ? ncclInProgress : result;
        uint64_t waited_us = clock_us() - start_us;
        if (result != ncclInProgress)
            break;
        if ((stop && atomic_load(stop)) || waited_us / 1000 > timeout_ms)
            return fail(error, CONVOY_UNREACHABLE, "NCCL has not answered for %d ms",
                        (int)(waited_us / 1000));
        if (waited_us < SPIN_US)
            sched_yield();
        else
            clock_sleep_us(NAP_US);
    }
    return report(result, error);
}

convoy_status communicator_settle(struct communicator *communicator, ncclResult_t result, uint64_t timeout_ms,
                                  struct error *error) {
    convoy_status status = await(communicator, false, result, communicator->stop, timeout_ms, error);
    communicator->unsound |= status != CONVOY_OK;
    return status;
}

/* Never a finalize or a destroy, which wait for peers. The parent goes first: that ends a shrink. */
void communicator_drop(struct communicator *communicator) {
    if (communicator->handle)
        NCCL(ncclCommAbort(communicator->handle));
    ncclComm_t child = __atomic_load_n(&communicator->child, __ATOMIC_ACQUIRE);
    if (child)
        NCCL(ncclCommAbort(child));
    *communicator = (struct communicator){communicator->stop};
}

void communicator_halt(struct communicator *communicator, bool busy, uint64_t timeout_ms) {
    struct error ignored;
    bool keep = communicator->handle && !communicator->unsound && ncclCommShrink &&
                (!busy || ncclCommRevoke) && state_of(communicator->handle) == ncclSuccess;
    if (keep && busy)
        keep = !await(communicator, false, NCCL(ncclCommRevoke(communicator->handle, NCCL_REVOKE_DEFAULT)),
                      NULL, timeout_ms, &ignored);
    if (!keep)
        communicator_drop(communicator);
}

static struct card card_of(const struct meeting *meeting, uint32_t member) {
    struct card card;
    memcpy(&card, meeting->cards + member * CARD_BYTES, sizeof card);
    return card;
}

static bool all_are(const struct meeting *meeting, unsigned stage) {
    for (uint32_t member = 0; member < meeting->size; member++)
        if (card_of(meeting, member).stage != stage)
            return false;
    return true;
}

/* A shrink keeps the order of the ranks, and must leave out at least one. */
static bool can_shrink(const struct communicator *communicator, const struct meeting *meeting) {
    for (uint32_t member = 0; member < meeting->size; member++) {
        struct card card = card_of(meeting, member);
        if (!card.parent || card.parent != communicator->group ||
            (member && card.parent_rank <= card_of(meeting, member - 1).parent_rank))
            return false;
    }
    return meeting->size < communicator->size;
}

static ncclConfig_t configuration(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return config;
}

static bool shrink(struct communicator *communicator, const struct meeting *meeting) {
    int *excluded = calloc(communicator->size, sizeof *excluded), count = 0;
    if (!excluded)
        return false;
    for (uint32_t rank = 0, member = 0; rank < communicator->size; rank++)
        if (member < meeting->size && card_of(meeting, member).parent_rank == rank)
            member++;
        else
            excluded[count++] = (int)rank;
    ncclConfig_t config = configuration();
    struct error ignored;
    communicator->unsound = true;
    ncclResult_t result = NCCL(ncclCommShrink(communicator->handle, excluded, count, &communicator->child,
                                              &config, NCCL_SHRINK_DEFAULT));
    bool shrunk = !await(communicator, true, result ? result : ncclInProgress, communicator->stop,
                         SHRINK_LINK_TIMEOUTS * meeting->link_timeout_ms, &ignored);
    free(excluded);
    return shrunk;
}

static void take_up(struct communicator *communicator, ncclComm_t handle, struct meeting *meeting) {
    *communicator =
        (struct communicator){communicator->stop, handle, NULL, meeting->group, meeting->self, meeting->size};
    meeting->is_over = true;
}

static convoy_status initialise(struct communicator *communicator, struct meeting *meeting,
                                struct error *error) {
    ncclConfig_t config = configuration();
    ncclComm_t handle = NULL;
    ncclResult_t result = NCCL(ncclCommInitRankConfig(&handle, (int)meeting->size, card_of(meeting, 0).name,
                                                      (int)meeting->self, &config));
    take_up(communicator, handle, meeting);
    return communicator_settle(communicator, result ? result : ncclInProgress, meeting->stall_timeout_ms,
                               error);
}

/* All members see the same cards, so all take the same way: they shrink if they can, and else start anew. */
convoy_status communicator_meet(struct communicator *communicator, struct meeting *meeting,
                                struct error *error) {
    struct card card = {OFFERED, communicator->rank, communicator->group};
    if (meeting->size == 1 || (meeting->round && all_are(meeting, SHRUNK))) {
        ncclComm_t child = communicator->child;
        communicator->child = NULL;
        communicator_drop(communicator);
        take_up(communicator, child, meeting);
    } else if (meeting->round && all_are(meeting, NAMED)) {
        return initialise(communicator, meeting, error);
    } else if (meeting->round == 1 && can_shrink(communicator, meeting)) {
        card.stage = shrink(communicator, meeting) ? SHRUNK : REFUSED;
    } else if (meeting->round) {
        communicator_drop(communicator);
        card.stage = NAMED;
        if (meeting->self == 0 && report(NCCL(ncclGetUniqueId(&card.name)), error))
            return error->status;
    }
    memcpy(meeting->cards + meeting->self * CARD_BYTES, &card, sizeof card);
    return CONVOY_OK;
}
