/* Loads a lighthouse with replicas that speak the protocol over real connections, but train nothing. It takes
 * the lighthouse and the token from the environment, and prints lines of JSON.
 *
 *     load hold JOBS REPLICAS SECONDS   Only beats for that long. Then it loses five replicas, one by one.
 *     load churn JOINS                  Replicas with new names join a job and leave it. */
#include "base/alloc.h"
#include "base/clock.h"
#include "base/token.h"
#include "transport/rpc.h"
#include <err.h>
#include <sys/resource.h>
#include <unistd.h>
#include <uthash.h>

enum { BEAT_MS = 400, LIMIT = 8192, CHURN_BATCH = 50, REGROUPS = 5, PATIENCE_MS = 60000 };

static struct fake {
    struct rpc_stream *stream;
    Wire__Report report;
    Wire__Tag tag;
    UT_hash_handle hh;
} fakes[LIMIT], *by_stream;

static struct rpc_loop *loop;
static struct address lighthouse;
static size_t used, bytes_received;

static void say(struct fake *fake, Wire__Phase phase) {
    fake->report.phase = phase;
    rpc_send(fake->stream, wire_pack(&(&(Wire__Request)WIRE_REQUEST(REPORT, report, &fake->report))->base));
}

static void join(size_t place, size_t job, uint32_t start_replicas) {
    static uint64_t serial;
    char job_name[32], name[32];
    struct fake *fake = &fakes[place];
    *fake = (struct fake){rpc_connect(loop, &lighthouse, NULL), WIRE__REPORT__INIT, WIRE__TAG__INIT};
    fake->report.phase = WIRE__PHASE__PHASE_READY;
    fake->report.tag = &fake->tag;
    fake->report.replayable = true;
    HASH_ADD_PTR(by_stream, stream, fake);
    used = MAX(used, place + 1);
    Wire__Settings settings = {PROTOBUF_C_MESSAGE_INIT(&wire__settings__descriptor),
                               .backend = "socket",
                               .ranks = 1,
                               .min_replicas = 1,
                               .heartbeat_timeout_ms = 5 * BEAT_MS,
                               .stall_timeout_ms = PATIENCE_MS};
    Wire__Addresses addresses = {PROTOBUF_C_MESSAGE_INIT(&wire__addresses__descriptor), "127.0.0.1:40001", "",
                                 "127.0.0.1:40002", ""};
    text_format(job_name, sizeof job_name, "load-%d-%zu", (int)getpid(), job);
    text_format(name, sizeof name, "replica-%" PRIu64, ++serial);
    Wire__Hello hello = {PROTOBUF_C_MESSAGE_INIT(&wire__hello__descriptor),
                         WIRE_VERSION,
                         job_name,
                         name,
                         0,
                         serial,
                         &settings,
                         &addresses,
                         &fake->report,
                         start_replicas,
                         .family_secret = ""};
    rpc_send(fake->stream, wire_pack(&(&(Wire__Request)WIRE_REQUEST(HELLO, hello, &hello))->base));
}

/* Orders are not expanded, which each replica would do on a host of its own. */
static void obey(struct fake *fake, const Wire__Order *order) {
    bool starts = order->body_case == WIRE__ORDER__BODY_START,
         judges = order->body_case == WIRE__ORDER__BODY_VERDICT;
    const Wire__Quorum *quorum = starts ? order->start->quorum : judges ? order->verdict->replay : NULL;
    if (starts)
        fake->tag = *order->start->tag;
    if (quorum) {
        fake->report.quorum_size =
            (uint32_t)(quorum->n_members +
                       (quorum->follows ? fake->report.quorum_size - quorum->n_dropped : 0));
        fake->report.quorum = quorum->id;
        fake->report.phase = WIRE__PHASE__PHASE_RUNNING;
        fake->report.step = ++fake->tag.steps; /* As if it had committed one. */
        fake->tag.batches++;
        fake->tag.quorum = quorum->id;
    } else if (judges) {
        say(fake, WIRE__PHASE__PHASE_READY);
    } else if (order->body_case == WIRE__ORDER__BODY_REGROUP &&
               fake->report.phase == WIRE__PHASE__PHASE_RUNNING) {
        say(fake, order->regroup->now ? WIRE__PHASE__PHASE_STOPPED : WIRE__PHASE__PHASE_READY);
    } else if (order->body_case == WIRE__ORDER__BODY_DISMISSAL) {
        errx(1, "dismissed: %s", order->dismissal->text);
    }
}

/* The beats are spread evenly over their period. */
static void beat(void) {
    static uint64_t beaten_ms;
    Wire__Heartbeat heartbeat = WIRE__HEARTBEAT__INIT;
    for (beaten_ms = MAX(beaten_ms, clock_ms() - BEAT_MS); beaten_ms < clock_ms(); beaten_ms++)
        for (size_t i = beaten_ms % BEAT_MS; i < used; i += BEAT_MS) {
            heartbeat.tag = &fakes[i].tag;
            if (fakes[i].stream)
                rpc_send(fakes[i].stream,
                         wire_pack(&(&(Wire__Request)WIRE_REQUEST(HEARTBEAT, heartbeat, &heartbeat))->base));
        }
}

static void turn(void) {
    beat();
    struct rpc_event event = rpc_next(loop, clock_ms() + 1);
    struct fake *fake = NULL;
    HASH_FIND_PTR(by_stream, &event.stream, fake);
    if (fake && event.kind == RPC_CLOSED)
        errx(1, "a stream closed: %s", event.detail);
    if (!fake)
        return;
    Wire__Order *order = wire__order__unpack(NULL, event.size, event.data);
    bytes_received += event.size;
    obey(fake, order);
    wire_free(order);
}

static void await_quorum(size_t first, size_t size) {
    uint64_t deadline = clock_ms() + PATIENCE_MS;
    for (size_t i = first; i < first + size;
         i += fakes[i].report.phase == WIRE__PHASE__PHASE_RUNNING && fakes[i].report.quorum_size == size) {
        if (fakes[i].report.phase != WIRE__PHASE__PHASE_RUNNING || fakes[i].report.quorum_size != size)
            turn();
        if (clock_ms() > deadline)
            errx(1, "no quorum of %zu", size);
    }
}

static void drop(struct fake *fake) {
    HASH_DEL(by_stream, fake); /* NOLINT(clang-analyzer-core.NullDereference): it is in the table */
    rpc_cancel(fake->stream);
    fake->stream = NULL;
}

static void idle(uint64_t ms) {
    for (uint64_t end = clock_ms() + ms; clock_ms() < end;)
        turn();
}

static void hold(size_t jobs, size_t replicas, uint64_t seconds) {
    for (size_t job = 0; job < jobs; job++) {
        for (size_t i = 0; i < replicas; i++) {
            join(job * replicas + i, job, (uint32_t)replicas);
            turn();
        }
        await_quorum(job * replicas, replicas);
    }
    puts("{\"event\": \"holding\"}");
    idle(1000 * seconds);
    puts("{\"event\": \"held\"}");
    for (size_t size = replicas - 1; size >= replicas - REGROUPS; size--) {
        uint64_t start = clock_us();
        bytes_received = 0;
        drop(&fakes[size]);
        await_quorum(0, size);
        printf("{\"event\": \"regroup\", \"ms\": %.2f, \"bytes\": %zu}\n", clock_ms_since(start),
               bytes_received);
        idle(BEAT_MS / 2);
    }
}

static void churn(size_t joins) {
    join(0, 0, 1);
    for (size_t done = 0; done <= joins; done += CHURN_BATCH) {
        await_quorum(0, 1);
        if (done % (joins / 10) < CHURN_BATCH)
            printf("{\"event\": \"churned\", \"joins\": %zu}\n", done);
        for (size_t i = 1; i <= CHURN_BATCH; i++)
            join(i, 0, 1);
        await_quorum(0, 1 + CHURN_BATCH);
        for (size_t i = 1; i <= CHURN_BATCH; i++)
            drop(&fakes[i]);
    }
}

int main(int count, char **arguments) {
    uint64_t numbers[3] = {0};
    bool valid = count == 3 || count == 5;
    for (int i = 2; valid && i < count; i++)
        valid = text_to_number(arguments[i], &numbers[i - 2]);
    if (!valid || (count == 5 ? numbers[0] * numbers[1] > LIMIT || numbers[1] <= REGROUPS : numbers[0] < 10))
        errx(2, "see the top of bench/load.c for the arguments");
    struct error error;
    char *token = NULL;
    const char *address = getenv("CONVOY_LIGHTHOUSE");
    if (address_parse(address ? address : "", &lighthouse, &error) || token_load(NULL, &token, &error) ||
        rpc_loop_create(token, &loop, &error))
        errx(1, "%s", error.text);
    free(token);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){2 * LIMIT, 2 * LIMIT});
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (count == 5)
        hold(numbers[0], numbers[1], numbers[2]);
    else
        churn(numbers[0]);
    rpc_loop_destroy(loop);
    return 0;
}
