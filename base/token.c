#include "base/token.h"

#include "base/file.h"
#include "base/secret.h"
#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TOKEN_LIMIT = 1024 };

static convoy_status token_path(char path[PATH_MAX], struct error *error) {
    const char *config = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");
    const struct passwd *user = home && *home ? NULL : getpwuid(getuid());
    if (user)
        home = user->pw_dir;
    if (config && *config)
        snprintf(path, PATH_MAX, "%s/convoy/token", config);
    else if (home && *home)
        snprintf(path, PATH_MAX, "%s/.config/convoy/token", home);
    else
        return fail(error, CONVOY_INVALID, "there is no home folder to keep a token in; set CONVOY_TOKEN");
    return CONVOY_OK;
}

/* Replicas start together. Linking a whole file into place lets one win, and all read the winner's. */
static convoy_status token_create(char *path, struct error *error) {
    char *slash = strrchr(path, '/');
    *slash = '\0';
    folder_make(path, 0700);
    *slash = '/';
    char secret[SECRET_SIZE], draft[PATH_MAX + 8];
    if (secret_generate(secret, error))
        return error->status;
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int file = mkstemp(draft);
    bool made = file >= 0 && dprintf(file, "%s\n", secret) == SECRET_SIZE && !fsync(file) &&
                (!link(draft, path) || errno == EEXIST);
    int cause = errno;
    if (file >= 0) {
        close(file);
        unlink(draft);
    }
    if (!made)
        return fail(error, CONVOY_SYSTEM, "cannot create the token file %s: %s; set CONVOY_TOKEN instead",
                    path, strerror(cause));
    return CONVOY_OK;
}

static convoy_status token_read(char *path, char text[TOKEN_LIMIT + 2], struct error *error) {
    if (token_path(path, error) || (access(path, F_OK) && token_create(path, error)))
        return error->status;
    FILE *file = fopen(path, "re");
    if (!file)
        return fail(error, CONVOY_SYSTEM, "cannot read the token file %s: %s", path, strerror(errno));
    struct stat about;
    bool private = !fstat(fileno(file), &about) && !(about.st_mode & 077);
    size_t size = fread(text, 1, TOKEN_LIMIT + 1, file);
    text[size] = '\0';
    fclose(file);
    if (!private)
        return fail(error, CONVOY_DENIED, "other users have access to the token file %s; chmod it to 600",
                    path);
    if (strlen(text) != size)
        return fail(error, CONVOY_INVALID, "the token file %s is not UTF-8 text", path);
    return CONVOY_OK;
}

convoy_status token_load(const char *given, char **token, struct error *error) {
    char source[PATH_MAX] = "the options or CONVOY_TOKEN", stored[TOKEN_LIMIT + 2] = "";
    const char *text = given && *given ? given : getenv("CONVOY_TOKEN");
    if (!text || !*text) {
        if (token_read(source, stored, error))
            return error->status;
        text = stored;
    }
    size_t size = strlen(text);
    if (size > TOKEN_LIMIT)
        return fail(error, CONVOY_INVALID, "the token in %s is longer than %d bytes", source, TOKEN_LIMIT);
    const char *end = text + size;
    if (!strncmp(text, "\xef\xbb\xbf", 3))
        text += 3;
    while (text < end && isspace((unsigned char)*text))
        text++;
    while (text < end && isspace((unsigned char)end[-1]))
        end--;
    if (text == end)
        return fail(error, CONVOY_INVALID, "the token in %s is empty", source);
    *token = strndup(text, (size_t)(end - text));
    return *token ? CONVOY_OK : fail_memory(error);
}
