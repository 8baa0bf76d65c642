/* The token that guards a lighthouse. */
#ifndef BASE_TOKEN_H
#define BASE_TOKEN_H

#include "base/error.h"

/* The token is `given`, or CONVOY_TOKEN, or the user's token file, which is made on first use. White
 * space around it does not count. */
convoy_status token_load(const char *given, char **token, struct error *error);

#endif
