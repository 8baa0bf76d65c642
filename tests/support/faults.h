/* Faults that the worker brings on itself at exact points inside the library. The linker routes a few of the
 * library's internal calls through faults.c; the library itself has no test hooks. */
#ifndef TESTS_SUPPORT_FAULTS_H
#define TESTS_SUPPORT_FAULTS_H

#include <stdbool.h>
#include <stdint.h>

/* `text` is WHAT or WHAT@STEP. Returns false if it names no fault.
 *
 * kill-POINT, stop-POINT  Once, raise that signal in: compute, reduce, vote, open, connect,
 *                         replay, heal or serve.
 * lie                     Once, when an all-reduce fails, report success and leave garbage.
 * commit-alone            Once, keep the vote to itself, stop, and when woken take the vote as passed.
 * reset                   Once, reset its links in an all-reduce.
 * break                   The same in every all-reduce.
 * flip, short             Serve snapshots with a flipped byte, or without their end.
 * impostor                Serve snapshots under another key than the one that it announced.
 * tell                    Print its secrets and addresses.
 * throttle                Fetch snapshots at about 2 MiB/s. */
bool faults_arm(const char *text);

void faults_in_compute(uint64_t step);

#endif
