#include "cli/cli.h"

#include "base/alloc.h"
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct command *const commands[] = {&run_command,     &lighthouse_command, &status_command,
                                                 &drain_command,   &kill_command,       &checkpoint_command,
                                                 &schedule_command};
static const struct command *current;

static int hint_at_help(void) {
    fprintf(stderr, "See `convoy %s%s--help`.\n", current ? current->name : "", current ? " " : "");
    return EXIT_USAGE;
}

int usage_error(const char *format, ...) {
    char text[TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "convoy: %s\n", text);
    return hint_at_help();
}

int report_error(const struct error *error) {
    fprintf(stderr, "convoy: %s\n", error->text);
    return EXIT_FAILURE;
}

int next_option(int count, char **arguments, const struct option *options, bool in_order) {
    int option = getopt_long(count, arguments, in_order ? "+h" : "h", options, NULL);
    if (option == '?')
        exit(hint_at_help());
    if (option == 'h')
        exit(fputs(current->help, stdout) < 0);
    return option;
}

uint64_t parse_number(const char *option, uint64_t least, uint64_t most) {
    uint64_t number = 0;
    if (!text_to_number(optarg, &number) || number < least || number > most)
        exit(usage_error("%s is \"%s\"; it must be a whole number from %" PRIu64 " to %" PRIu64, option,
                         optarg, least, most));
    return number;
}

const char *environment_or(const char *variable, const char *otherwise) {
    const char *value = getenv(variable);
    return value && *value ? value : otherwise;
}

static int print_overview(FILE *out) {
    fputs("Usage: convoy COMMAND [OPTIONS]\n\nKeeps a training job running while its replicas fail.\n\n",
          out);
    for (size_t i = 0; i < LENGTH(commands); i++)
        fprintf(out, "  %-12s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`convoy COMMAND --help` tells more, and `convoy --version` gives the version.\n", out);
    return out == stdout ? EXIT_SUCCESS : EXIT_USAGE;
}

int main(int count, char **arguments) {
    if (count < 2)
        return print_overview(stderr);
    const char *name = arguments[1];
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help"))
        return print_overview(stdout);
    if (!strcmp(name, "--version"))
        return puts("convoy " CONVOY_VERSION) < 0;
    for (size_t i = 0; i < LENGTH(commands); i++)
        if (!strcmp(name, commands[i]->name)) {
            current = commands[i];
            arguments[1] = "convoy"; /* getopt_long begins its messages with this. */
            return current->run(count - 1, arguments + 1);
        }
    return usage_error("there is no command \"%s\"", name);
}
