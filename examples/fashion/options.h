#ifndef FASHION_OPTIONS_H
#define FASHION_OPTIONS_H

#include <err.h>
#include <getopt.h>
#include <stdint.h>
#include <stdlib.h>

/* Reads the argument of the option that getopt has just found, or exits. */
static inline uint32_t parse_number(const char *name, uint32_t least) {
    char *end = NULL;
    long long number = strtoll(optarg, &end, 10);
    if (end == optarg || *end || number < least || number > UINT32_MAX)
        errx(2, "--%s is \"%s\"; it must be a whole number, at least %u", name, optarg, least);
    return (uint32_t)number;
}

#endif
