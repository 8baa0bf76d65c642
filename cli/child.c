#include "cli/child.h"

#include "base/alloc.h"
#include "base/secret.h"
#include "cli/sweep.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { READ_BYTES = 64 * KIB, LINE_LIMIT = 1 * MIB, LAST_READS = 64 };

static char launch_mark[MARK_SIZE / 2]; /* How the marks of all our children begin. */
static int guardian = -1; /* Hears the id of each group that starts, and its negative when it is gone. */

static _Noreturn void guard(int news) {
    pid_t *groups = NULL, group = 0;
    size_t count = 0, capacity = 0;
    while (read(news, &group, sizeof group) == sizeof group) {
        if (group > 0 && array_reserve(&groups, &capacity, count + 1, sizeof group))
            groups[count++] = group;
        for (size_t i = 0; i < count; i++)
            if (groups[i] == -group)
                groups[i] = groups[--count];
    }
    while (count > 0)
        kill(-groups[--count], SIGKILL);
    sweep(launch_mark);
    _exit(0);
}

convoy_status guardian_start(struct error *error) {
    uint64_t id = 0;
    if (random_fill(&id, sizeof id, error))
        return error->status;
    text_format(launch_mark, sizeof launch_mark, "CONVOY_RUN_%016" PRIx64 "=", id);
    int ends[2];
    pid_t pid = pipe2(ends, O_CLOEXEC) ? -1 : fork();
    if (pid < 0)
        return fail(error, CONVOY_SYSTEM, "cannot start a process: %s", strerror(errno));
    if (pid == 0) {
        setsid();
        dup2(ends[0], STDIN_FILENO);
        closefrom(STDOUT_FILENO);
        guard(STDIN_FILENO);
    }
    close(ends[0]);
    guardian = ends[1];
    return CONVOY_OK;
}

static void tell_guardian(pid_t group) {
    if (write(guardian, &group, sizeof group) < 0)
        perror("convoy: cannot reach the process that cleans up after a crash");
}

/* Our own environment stays as it is, since other threads may be reading it. */
static char **merge_environments(char **lists[], size_t list_count) {
    size_t total = 0, count = 0;
    for (size_t i = 0; i < list_count; i++)
        for (char **entry = lists[i]; *entry; entry++)
            total++;
    char **merged = calloc(total + 1, sizeof *merged);
    for (size_t i = 0; merged && i < list_count; i++)
        for (char **entry = lists[i]; *entry; entry++) {
            size_t earlier = 0, length = strcspn(*entry, "=") + 1;
            while (earlier < count && strncmp(merged[earlier], *entry, length) != 0)
                earlier++;
            if (earlier == count)
                merged[count++] = *entry;
        }
    return merged;
}

/* Returns 0 or an errno. */
static int spawn(pid_t *pid, char **command, char **environment, int output, int errors) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    int code = posix_spawnp(pid, command[0], &actions, &attributes, command, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return code;
}

convoy_status child_start(struct child *child, char **command, char **own, char **common,
                          struct error *error) {
    int pipes[2][2] = {{-1, -1}, {-1, -1}};
    static uint64_t serial;
    text_format(child->mark, sizeof child->mark, "%s%016" PRIx64, launch_mark, serial++);
    char **environment =
        merge_environments((char **[]){(char *[]){child->mark, NULL}, own, common, environ}, 4);
    int code = !environment || pipe2(pipes[0], O_CLOEXEC) || pipe2(pipes[1], O_CLOEXEC)
                   ? errno
                   : spawn(&child->pid, command, environment, pipes[0][1], pipes[1][1]);
    free(environment);
    if (!code)
        tell_guardian(child->pid);
    for (int which = 0; which < 2; which++) {
        if (pipes[which][0] < 0)
            continue;
        close(pipes[which][1]);
        child->relays[which] = (struct relay){.from = pipes[which][0]};
        if (code)
            close(pipes[which][0]);
        else
            fcntl(pipes[which][0], F_SETFL, O_NONBLOCK);
    }
    return code ? fail(error, CONVOY_SYSTEM, "cannot run %s: %s", command[0], strerror(code)) : CONVOY_OK;
}

void child_signal(const struct child *child, int signal) {
    if (child->pid)
        kill(-child->pid, signal);
}

/* A carriage return ends a line too, so that progress bars keep their label. */
static size_t line_length(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (text[i] == '\n' || (text[i] == '\r' && i + 1 < length && text[i + 1] != '\n'))
            return i + 1;
    return 0;
}

static void print_lines(struct child *child, int which, bool all) {
    struct relay *relay = &child->relays[which];
    FILE *out = which ? stderr : stdout;
    size_t done = 0;
    flockfile(out);
    while (done < relay->length) {
        size_t whole = line_length(relay->line + done, relay->length - done);
        if (!whole && !all && relay->length - done < LINE_LIMIT)
            break;
        fprintf(out, "[%s] ", child->label);
        fwrite(relay->line + done, 1, whole ? whole : relay->length - done, out);
        fputs(whole ? "" : "\n", out);
        done = whole ? done + whole : relay->length;
    }
    fflush(out);
    funlockfile(out);
    if (done)
        memmove(relay->line, relay->line + done, relay->length -= done);
}

static void close_relay(struct child *child, int which) {
    struct relay *relay = &child->relays[which];
    if (relay->from < 0)
        return;
    print_lines(child, which, true);
    close(relay->from);
    free(relay->line);
    *relay = (struct relay){.from = -1};
}

bool child_relay(struct child *child, int which) {
    struct relay *relay = &child->relays[which];
    if (relay->from < 0 || !array_reserve(&relay->line, &relay->capacity, relay->length + READ_BYTES, 1))
        return false;
    ssize_t count = read(relay->from, relay->line + relay->length, READ_BYTES);
    if (count == 0)
        close_relay(child, which);
    if (count <= 0)
        return false;
    relay->length += (size_t)count;
    print_lines(child, which, false);
    return true;
}

bool child_reap(struct child *child, int *status) {
    /* Until it is reaped, its id cannot pass to another process, and the group is safe to kill. */
    siginfo_t info = {0};
    if (!child->pid || waitid(P_PID, (id_t)child->pid, &info, WEXITED | WNOHANG | WNOWAIT) || !info.si_pid)
        return false;
    child_signal(child, SIGKILL);
    sweep(child->mark);
    tell_guardian(-child->pid);
    waitpid(child->pid, status, 0);
    child->pid = 0;
    for (int which = 0; which < 2; which++) {
        for (int reads = 0; reads < LAST_READS && child_relay(child, which); reads++) {
        }
        close_relay(child, which);
    }
    return true;
}
