/* Gloo's TCP transport, for C. No exception gets out: calls return false, and gloo_error says why. */
#ifndef COLLECTIVES_GLOO_SHIM_H
#define COLLECTIVES_GLOO_SHIM_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct gloo_links;

/* NULL if memory ran out. */
struct gloo_links *gloo_create(void);
void gloo_destroy(struct gloo_links *links);
const char *gloo_error(const struct gloo_links *links);

/* Runs on copies of these connected sockets, one for each member. The thread must block SIGPIPE. */
bool gloo_adopt(struct gloo_links *links, int self, int size, const int *sockets);
/* A failure shows in the flush. */
void gloo_post(struct gloo_links *links, bool sends, int peer, void *data, size_t size);
/* Blocks until all that was posted is done. */
bool gloo_flush(struct gloo_links *links);
/* From any thread: fails every flush until gloo_leave. */
void gloo_interrupt(struct gloo_links *links);
/* Closes the copies of the sockets. Nothing that was posted is touched afterwards. */
void gloo_leave(struct gloo_links *links);

#ifdef __cplusplus
}
#endif
#endif
