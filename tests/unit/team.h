/* Runs a group's members as processes, with their tensors in the memory under test. */
#ifndef TESTS_UNIT_TEAM_H
#define TESTS_UNIT_TEAM_H

#include "collectives/backend.h"
#include "tests/unit/unit.h"

enum { MOST = 5, PATIENCE_MS = 60000 };

extern const char *team_backend;
extern convoy_memory team_memory;

struct member {
    struct team *team;
    uint32_t self;
    const char *secret;
    struct alarm alarm;
    struct endpoint *endpoint;
    struct group *group;
    void *stream;
    struct error error;
};

/* In shared memory. */
struct team {
    uint32_t size;
    uint64_t link_timeout_ms;
    pthread_barrier_t barrier;
    char addresses[MOST][BACKEND_ADDRESS_SIZE];
    struct peer peers[MOST];
    struct member members[MOST];
    uint64_t hashes[MOST];
};

void run_team(uint32_t size, uint64_t link_timeout_ms, void (*act)(struct member *));
/* Leaves its group for a new one. */
convoy_status join(struct member *member, uint64_t id);

/* A copy of host memory, which on the GPU is only queued. */
uint8_t *upload(struct member *member, const void *bytes, size_t size);
/* Copies it back, and frees it. */
void download(struct member *member, uint8_t *uploaded, void *bytes, size_t size);
convoy_tensor view(const struct member *member, void *uploaded, size_t count, convoy_dtype dtype);

struct collective prepare(struct member *member, convoy_collective request);
/* Waits until it is done, or aborts the group. */
convoy_status finish(struct member *member, struct collective *collective);
convoy_status perform(struct member *member, convoy_collective request, double weight);
void check_same_everywhere(struct member *member, const void *bytes, size_t size);

/* compression.c */
void compression_trial(struct member *member, uint64_t seed);

#endif
