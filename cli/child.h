/* Child processes whose output is labelled, and which cannot outlive this one. */
#ifndef CLI_CHILD_H
#define CLI_CHILD_H

#include "base/error.h"
#include <sys/types.h>

enum { MARK_SIZE = 64 };

struct relay {
    int from; /* -1 once closed. */
    char *line;
    size_t length, capacity;
};

/* Each leads a process group, so that signals reach what it starts in turn. */
struct child {
    char label[NAME_SIZE + 16];
    char mark[MARK_SIZE]; /* A variable that it and its descendants alone have. */
    pid_t pid;            /* 0 if it is not running. */
    struct relay relays[2];
};

/* Forks a process that kills the children if this one dies. Call it before any thread starts. */
convoy_status guardian_start(struct error *error);

/* The child's environment is ours, overridden by two lists of NAME=value that end with NULL. */
convoy_status child_start(struct child *child, char **command, char **own, char **common,
                          struct error *error);
void child_signal(const struct child *child, int signal);

/* Passes on what the child has written to its standard output (0) or error (1). Returns whether there was
 * any. */
bool child_relay(struct child *child, int which);

/* If the child has ended: kills what it left behind, passes on its last output and gives its wait status. */
bool child_reap(struct child *child, int *status);

#endif
