/* Finds what a child has left behind outside its process group, as torchrun does with its workers. */
#ifndef CLI_SWEEP_H
#define CLI_SWEEP_H

/* Kills every process that has inherited a variable whose NAME=value begins with `mark`. */
void sweep(const char *mark);

#endif
