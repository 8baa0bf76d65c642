#include "cli/supervise.h"

#include "base/clock.h"
#include "cli/child.h"
#include "cli/cli.h"
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    FIRST_BACKOFF_MS = 100,
    LONGEST_BACKOFF_MS = 2000,
    STABLE_MS = 60000,       /* A replica that has run this long gets its restarts back. */
    SIBLING_GRACE_MS = 1000, /* For the other ranks of a failed one to say what they saw. */
    STOP_GRACE_MS = 30000,
    REHEARSAL_RETRY_MS = 100,
    LONGEST_WAIT_MS = 60000,
};

struct replica {
    char name[NAME_SIZE];
    struct child *ranks;
    enum {
        WAITING,
        RUNNING,
        SUCCEEDED,
        LEFT,
        LOST,
        FAILED
    } state; /* The run can do without one that is lost. */
    uint64_t running, restarts, started_ms;
    uint64_t due_ms; /* To start it if it waits, and to kill it if it runs; or 0. */
    bool failed, rehearsed;
};

struct supervisor {
    const struct launch *launch;
    struct replica *replicas;
    struct child *children;
    struct pollfd *polls;
    size_t child_count;
    int signals, stopped_by;
    bool stopping, cut_short;
    uint64_t rehearsal_ms;
};

#define FOR_EACH_REPLICA(supervisor, each)                                                                   \
    for (struct replica *each = (supervisor)->replicas;                                                      \
         each < (supervisor)->replicas + (supervisor)->launch->replicas; each++)

sigset_t supervised_signals(void) {
    static const int numbers[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < LENGTH(numbers); i++) {
        struct sigaction action; /* Under nohup, a hangup is to be ignored. */
        if (numbers[i] != SIGHUP || sigaction(SIGHUP, NULL, &action) || action.sa_handler != SIG_IGN)
            sigaddset(&set, numbers[i]);
    }
    return set;
}

/* The lighthouse's newest record of the job, or NULL. */
static json_t *ask_about_job(const struct launch *launch) {
    json_t *status = NULL;
    struct error ignored;
    ask_lighthouse(launch->lighthouse, launch->job, "", false, &status, &ignored);
    json_t *jobs = json_object_get(status, "jobs");
    while (json_array_size(jobs) > 1)
        json_array_remove(jobs, 0);
    return status;
}

static const json_t *job_in(const json_t *status) {
    return json_array_get(json_object_get(status, "jobs"), 0);
}

/* A record from before this launch does not count. */
static bool job_has_finished(const struct supervisor *supervisor, const json_t *status) {
    FOR_EACH_REPLICA(supervisor, replica) {
        if (status_has(status, replica->name, "finished") || status_has(status, replica->name, "gone"))
            return !strcmp(text_at(job_in(status), "state"), "finished");
    }
    return false;
}

static void signal_replica(const struct supervisor *supervisor, const struct replica *replica, int signal) {
    for (uint64_t rank = 0; rank < supervisor->launch->ranks; rank++)
        child_signal(&replica->ranks[rank], signal);
}

static void stop_all(struct supervisor *supervisor, int signal) {
    FOR_EACH_REPLICA(supervisor, replica) {
        signal_replica(supervisor, replica, supervisor->stopping ? SIGKILL : signal);
        replica->due_ms = replica->state == RUNNING ? clock_ms() + STOP_GRACE_MS : 0;
        if (replica->state == WAITING)
            replica->state = FAILED;
    }
    supervisor->stopping = true;
}

static void start_replica(struct supervisor *supervisor, struct replica *replica) {
    const struct launch *launch = supervisor->launch;
    *replica = (struct replica){
        .ranks = replica->ranks, .state = RUNNING, .restarts = replica->restarts, .started_ms = clock_ms()};
    text_format(replica->name, sizeof replica->name, "%s-%td", launch->prefix,
                replica - supervisor->replicas);
    for (uint64_t rank = 0; rank < launch->ranks; rank++) {
        struct child *child = &replica->ranks[rank];
        struct error error;
        char number[24];
        text_format(number, sizeof number, "%" PRIu64, rank);
        text_format(child->label, sizeof child->label, "%s%s%s", replica->name, launch->ranks > 1 ? "/" : "",
                    launch->ranks > 1 ? number : "");
        char variables[2][NAME_SIZE + 16];
        text_format(variables[0], sizeof variables[0], "CONVOY_REPLICA=%s", replica->name);
        text_format(variables[1], sizeof variables[1], "RANK=%s", number);
        if (child_start(child, launch->command, (char *[]){variables[0], variables[1], NULL},
                        launch->variables, &error)) {
            log_error(launch->logger, "%s", error.text);
            replica->state = replica->running ? RUNNING : FAILED;
            replica->failed = true;
            stop_all(supervisor, SIGKILL);
            return;
        }
        replica->running++;
        log_info(launch->logger, "started %s as process %d", child->label, (int)child->pid);
    }
}

/* With a lighthouse of our own, no other replica can come. */
static void stop_if_too_few(struct supervisor *supervisor, const json_t *status) {
    long long left = 0, needed = number_at(job_in(status), "min_replicas");
    FOR_EACH_REPLICA(supervisor, replica)
        left += replica->state == WAITING || replica->state == RUNNING;
    if (supervisor->launch->owns_lighthouse && left && left < needed &&
        !job_has_finished(supervisor, status)) {
        log_error(supervisor->launch->logger, "stopping: the job needs %lld replicas and has %lld left",
                  needed, left);
        supervisor->cut_short = true;
        stop_all(supervisor, SIGTERM);
    }
}

static void plan_restart(const struct launch *launch, struct replica *replica) {
    uint64_t backoff_ms = FIRST_BACKOFF_MS;
    if (!replica->rehearsed)
        backoff_ms = MIN(backoff_ms << MIN(replica->restarts, 16), LONGEST_BACKOFF_MS);
    replica->restarts += !replica->rehearsed;
    replica->state = WAITING;
    replica->due_ms = clock_ms() + backoff_ms;
    log_info(launch->logger, "restarting %s in %" PRIu64 " ms", replica->name, backoff_ms);
}

/* Once all its ranks have ended. One that fails after the run has finished would only train it again. */
static void settle_replica(struct supervisor *supervisor, struct replica *replica) {
    const struct launch *launch = supervisor->launch;
    replica->due_ms = 0;
    replica->state = replica->failed ? FAILED : SUCCEEDED;
    if (supervisor->stopping)
        return;
    if (clock_ms() - replica->started_ms > STABLE_MS)
        replica->restarts = 0;
    json_t *status = ask_about_job(launch);
    if (!replica->failed) {
        replica->state = status_has(status, replica->name, "left") ? LEFT : SUCCEEDED;
    } else if (status_has(status, replica->name, "finished") && !replica->rehearsed) {
        log_error(launch->logger, "%s failed after it had finished training", replica->name);
    } else if (replica->restarts < launch->max_restarts || replica->rehearsed) {
        plan_restart(launch, replica);
    } else {
        log_error(launch->logger, "giving up on %s after %" PRIu64 " restarts", replica->name,
                  replica->restarts);
        replica->state = LOST;
    }
    stop_if_too_few(supervisor, status);
    json_decref(status);
}

static void reap_children(struct supervisor *supervisor) {
    const struct launch *launch = supervisor->launch;
    for (size_t i = 0; i < supervisor->child_count; i++) {
        struct child *child = &supervisor->children[i];
        struct replica *replica = &supervisor->replicas[i / launch->ranks];
        int status = 0;
        if (!child_reap(child, &status))
            continue;
        if (WIFSIGNALED(status))
            log_warning(launch->logger, "%s was ended by SIG%s", child->label,
                        sigabbrev_np(WTERMSIG(status)));
        else if (status)
            log_warning(launch->logger, "%s exited with status %d", child->label, WEXITSTATUS(status));
        if (status && !replica->failed && !supervisor->stopping)
            replica->due_ms = clock_ms() + SIBLING_GRACE_MS;
        replica->failed |= status != 0;
        if (!--replica->running)
            settle_replica(supervisor, replica);
    }
}

static void take_signals(struct supervisor *supervisor) {
    for (struct signalfd_siginfo info; read(supervisor->signals, &info, sizeof info) == sizeof info;) {
        int signal = (int)info.ssi_signo;
        if (signal == SIGCHLD) {
            reap_children(supervisor);
        } else if (signal == SIGUSR1 || signal == SIGUSR2) {
            FOR_EACH_REPLICA(supervisor, replica)
                signal_replica(supervisor, replica, signal);
        } else {
            log_info(supervisor->launch->logger,
                     supervisor->stopping ? "killing the replicas on SIG%s" : "passing on SIG%s",
                     sigabbrev_np(signal));
            supervisor->stopped_by = signal;
            stop_all(supervisor, signal);
        }
    }
}

/* Spares the last replica that holds the state, since the job would then start over. */
static void rehearse_failure(struct supervisor *supervisor) {
    json_t *status = ask_about_job(supervisor->launch);
    struct replica *victim = NULL;
    uint64_t holders = 0;
    FOR_EACH_REPLICA(supervisor, replica) {
        bool holds =
            status_has(status, replica->name, "training") || status_has(status, replica->name, "spare");
        if (replica->state == RUNNING && !replica->failed && holds && (uint64_t)random() % ++holders == 0)
            victim = replica;
    }
    json_decref(status);
    supervisor->rehearsal_ms =
        clock_ms() + (holders > 1 ? supervisor->launch->kill_every_ms : REHEARSAL_RETRY_MS);
    if (holders < 2 || !victim)
        return;
    log_info(supervisor->launch->logger, "killing %s, as --kill-every asks", victim->name);
    victim->rehearsed = true;
    signal_replica(supervisor, victim, SIGKILL);
}

static void start_unless_over(struct supervisor *supervisor, struct replica *replica) {
    json_t *status = replica->started_ms ? ask_about_job(supervisor->launch) : NULL;
    if (job_has_finished(supervisor, status)) {
        log_info(supervisor->launch->logger, "the run has finished without %s", replica->name);
        replica->state = LOST;
        replica->due_ms = 0;
    } else {
        start_replica(supervisor, replica);
    }
    json_decref(status);
}

/* Returns when there is next something to do, or 0 if all replicas are done with. */
static uint64_t do_what_is_due(struct supervisor *supervisor) {
    if (supervisor->rehearsal_ms && !supervisor->stopping && clock_ms() >= supervisor->rehearsal_ms)
        rehearse_failure(supervisor);
    uint64_t next_ms =
        supervisor->rehearsal_ms && !supervisor->stopping ? supervisor->rehearsal_ms : UINT64_MAX;
    bool any = false;
    FOR_EACH_REPLICA(supervisor, replica) {
        bool due = replica->due_ms && clock_ms() >= replica->due_ms;
        if (due && replica->state == WAITING) {
            start_unless_over(supervisor, replica);
        } else if (due) {
            signal_replica(supervisor, replica, SIGKILL);
            replica->due_ms = 0;
        }
        any |= replica->state == WAITING || replica->state == RUNNING;
        next_ms = replica->due_ms ? MIN(next_ms, replica->due_ms) : next_ms;
    }
    return any ? MIN(next_ms, clock_ms() + LONGEST_WAIT_MS) : 0;
}

static void wait_for_news(struct supervisor *supervisor, uint64_t deadline_ms) {
    size_t count = 2 * supervisor->child_count;
    for (size_t i = 0; i < count; i++) {
        const struct child *child = &supervisor->children[i / 2];
        supervisor->polls[i] = (struct pollfd){child->pid ? child->relays[i % 2].from : -1, POLLIN};
    }
    supervisor->polls[count] = (struct pollfd){supervisor->signals, POLLIN};
    poll(supervisor->polls, count + 1, clock_ms_until(deadline_ms));
    for (size_t i = 0; i < count; i++)
        if (supervisor->polls[i].revents)
            child_relay(&supervisor->children[i / 2], (int)(i % 2));
    take_signals(supervisor);
}

static int exit_status(const struct supervisor *supervisor) {
    if (supervisor->stopped_by)
        return 128 + supervisor->stopped_by;
    bool failed = supervisor->cut_short, lost = false, succeeded = false;
    FOR_EACH_REPLICA(supervisor, replica) {
        failed |= replica->state == FAILED;
        lost |= replica->state == LOST;
        succeeded |= replica->state == SUCCEEDED;
    }
    /* With a lighthouse of our own, the job is over now, however its replicas came to exit. */
    if (!failed && (lost || (!succeeded && supervisor->launch->owns_lighthouse))) {
        json_t *status = ask_about_job(supervisor->launch);
        failed = !job_has_finished(supervisor, status);
        json_decref(status);
    }
    if (failed)
        log_error(supervisor->launch->logger, "the run did not succeed");
    return failed;
}

int supervise(const struct launch *launch) {
    sigset_t signals = supervised_signals();
    struct supervisor supervisor = {launch, .child_count = launch->replicas * launch->ranks,
                                    .signals = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC)};
    supervisor.replicas = calloc(launch->replicas, sizeof *supervisor.replicas);
    supervisor.children = calloc(supervisor.child_count, sizeof *supervisor.children);
    supervisor.polls = calloc(2 * supervisor.child_count + 1, sizeof *supervisor.polls);
    int status = EXIT_FAILURE;
    if (supervisor.signals < 0 || !supervisor.replicas || !supervisor.children || !supervisor.polls) {
        log_error(launch->logger, "out of memory or descriptors");
    } else {
        srandom((unsigned)clock_us());
        supervisor.rehearsal_ms = launch->kill_every_ms ? clock_ms() + launch->kill_every_ms : 0;
        for (size_t i = 0; i < launch->replicas; i++)
            supervisor.replicas[i] =
                (struct replica){.ranks = &supervisor.children[i * launch->ranks], .due_ms = 1};
        for (uint64_t next_ms; (next_ms = do_what_is_due(&supervisor));)
            wait_for_news(&supervisor, next_ms);
        status = exit_status(&supervisor);
    }
    free(supervisor.replicas);
    free(supervisor.children);
    free(supervisor.polls);
    return status;
}
