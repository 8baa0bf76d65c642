#include "tests/unit/team.h"

#include "base/hash.h"
#include "collectives/device/memory.h"
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

const char *team_backend;
convoy_memory team_memory;

convoy_status join(struct member *member, uint64_t id) {
    const struct team *team = member->team;
    group_close(member->group);
    struct membership membership = {
        id,          member->secret,        member->self, team->size,
        team->peers, team->link_timeout_ms, PATIENCE_MS,  .alarm = &member->alarm};
    CHECK(!group_open(member->endpoint, &membership, &member->group, &member->error));
    return group_advance(member->group, clock_ms() + PATIENCE_MS, &member->error);
}

static _Noreturn void run_member(struct member *member, void (*act)(struct member *)) {
    struct team *team = member->team;
    const struct backend *backend = NULL;
    struct address host;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGSEGV, SIG_DFL); /* cmocka's handler would go on with the next test. */
    setenv("NCCL_HOSTID", team->peers[member->self].name, 1); /* Lets the members share one GPU. */
    if (backend_find(team_backend, &backend, &member->error) ||
        address_parse("127.0.0.1:0", &host, &member->error) ||
        backend->listen(backend, &host, &member->endpoint, &member->error) ||
        (team_memory && device_open(NULL, &member->error)))
        check_failed(member->error.text, __FILE__, __LINE__);
    member->stream = team_memory ? gpu->stream_create() : NULL;
    TEXT_COPY(team->addresses[member->self], member->endpoint->address);
    pthread_barrier_wait(&team->barrier);
    act(member);
    pthread_barrier_wait(&team->barrier);
    group_close(member->group);
    backend->unlisten(member->endpoint);
    if (team_memory)
        gpu->stream_destroy(member->stream);
    exit(0);
}

void run_team(uint32_t size, uint64_t link_timeout_ms, void (*act)(struct member *)) {
    static const char *const names[MOST] = {"alpha", "beta", "gamma", "delta", "epsilon"};
    struct team *team = mmap(NULL, sizeof *team, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    *team = (struct team){size, link_timeout_ms};
    CHECK(!pthread_barrierattr_init(&shared) &&
          !pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) &&
          !pthread_barrier_init(&team->barrier, &shared, size));
    for (uint32_t i = 0; i < size; i++) {
        team->members[i] = (struct member){team, i, "secret"};
        team->peers[i] = (struct peer){names[i], team->addresses[i]};
        CHECK(alarm_init(&team->members[i].alarm));
    }
    fflush(NULL);
    for (uint32_t i = 0; i < size; i++)
        if (fork() == 0)
            run_member(&team->members[i], act);
    for (int status = 0; wait(&status) > 0;)
        CHECK(status == 0);
    for (uint32_t i = 0; i < size; i++)
        close(team->members[i].alarm.descriptor);
    munmap(team, sizeof *team);
}

convoy_tensor view(const struct member *member, void *uploaded, size_t count, convoy_dtype dtype) {
    return (convoy_tensor){uploaded, count, dtype, .memory = team_memory, member->stream};
}

uint8_t *upload(struct member *member, const void *bytes, size_t size) {
    convoy_tensor place = view(member, NULL, 0, CONVOY_U8);
    uint8_t *copy = team_memory ? gpu->allocate(size + 1, false) : malloc(size + 1);
    memory_copy(&place, copy, bytes, size);
    return copy;
}

void download(struct member *member, uint8_t *uploaded, void *bytes, size_t size) {
    convoy_tensor place = view(member, NULL, 0, CONVOY_U8);
    memory_copy(&place, bytes, uploaded, size);
    CHECK(!team_memory || !gpu->drain(member->stream, &(struct error){0}));
    if (team_memory)
        gpu->release(uploaded, false);
    else
        free(uploaded);
}

struct collective prepare(struct member *member, convoy_collective request) {
    struct collective collective;
    CHECK(!collective_prepare(&collective, &request, member->self, member->team->size, &member->error));
    if (team_memory) {
        collective.ready = gpu->event_create();
        collective.finished = gpu->event_create();
        gpu->record(collective.ready, member->stream);
    }
    return collective;
}

convoy_status finish(struct member *member, struct collective *collective) {
    convoy_status status = CONVOY_OK;
    while (!status && !collective->done)
        status = group_advance(member->group, clock_ms() + PATIENCE_MS, &member->error);
    CHECK(!status || !group_abort(member->group, &member->error));
    if (team_memory) {
        gpu->event_destroy(collective->ready);
        gpu->event_destroy(collective->finished);
    }
    return status;
}

convoy_status perform(struct member *member, convoy_collective request, double weight) {
    struct collective collective = prepare(member, request);
    collective.weight = weight;
    group_submit(member->group, &collective);
    return finish(member, &collective);
}

void check_same_everywhere(struct member *member, const void *bytes, size_t size) {
    struct team *team = member->team;
    team->hashes[member->self] = hash_bytes(bytes, size, 0);
    pthread_barrier_wait(&team->barrier);
    CHECK(team->hashes[member->self] == team->hashes[0]);
    pthread_barrier_wait(&team->barrier);
}
