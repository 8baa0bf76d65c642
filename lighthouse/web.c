#include "lighthouse/web.h"

#include "base/embed.h"
#include "base/secret.h"
#include <stdlib.h>
#include <string.h>

EMBED(page_body, DASHBOARD "/body.html");
EMBED(page_style, DASHBOARD "/style.css");
EMBED(page_script, DASHBOARD "/script.js");

static struct http_reply reply_with(unsigned status, const char *type, char *text) {
    return text ? (struct http_reply){status, type, text, strlen(text), free, text}
                : http_text(HTTP_UNAVAILABLE, "out of memory\n");
}

/* The page holds no data. A browser cannot send the token for it, so it is also the body of the refusal, and
 * asks. */
static struct http_reply dashboard(unsigned status) {
    char nonce[SECRET_SIZE], *text = NULL;
    struct error error;
    int length = secret_generate(nonce, &error)
                     ? -1
                     : asprintf(&text,
                                "default-src 'none'; connect-src 'self'; img-src data:; script-src "
                                "'nonce-%s'; style-src 'nonce-%s'; "
                                "frame-ancestors 'none'; form-action 'none'; base-uri 'none'%c"
                                "%s<style nonce=\"%s\">%s</style><script nonce=\"%s\">%s</script>",
                                nonce, nonce, '\0', page_body, nonce, page_style, nonce, page_script);
    if (length < 0)
        return reply_with(status, NULL, NULL);
    const char *page = text + strlen(text) + 1;
    return (struct http_reply){status, "text/html; charset=utf-8", page, strlen(page), free, text, text};
}

static struct http_reply ask(const struct web *web, const struct http_request *request, bool acts) {
    Wire__Command command = WIRE__COMMAND__INIT;
    command.job = http_argument(request, "job");
    command.replica = acts ? http_argument(request, "replica") : "";
    command.kill = !strcmp(request->path, "/kill");
    if (acts && !*command.replica)
        return http_text(HTTP_BAD_REQUEST, "name one with ?job=JOB&replica=REPLICA");
    char problem[TEXT_SIZE] = "";
    json_t *status = lighthouse_ask(web->lighthouse, &command, problem);
    struct http_reply reply =
        *problem ? reply_with(HTTP_BAD_REQUEST, NULL, strdup(problem))
        : !strcmp(request->path, "/metrics")
            ? reply_with(HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", metrics_render(status))
            : reply_with(HTTP_OK, "application/json", json_dumps(status, JSON_REAL_PRECISION(6)));
    json_decref(status);
    return reply;
}

/* The token comes only in a header. A page of another site can neither add that, nor have the browser add it.
 */
struct http_reply web_answer(void *context, const struct http_request *request) {
    const struct web *web = context;
    const char *path = request->path;
    bool allowed = secret_matches(web->token, request->bearer, strlen(request->bearer));
    bool acts = !strcmp(path, "/drain") || !strcmp(path, "/kill");
    if (!strcmp(path, "/health"))
        return lighthouse_is_turning(web->lighthouse) ? http_text(HTTP_OK, "ok\n")
                                                      : http_text(HTTP_UNAVAILABLE, "stuck\n");
    if (!strcmp(path, "/"))
        return dashboard(allowed ? HTTP_OK : HTTP_UNAUTHORIZED);
    if (!acts && strcmp(path, "/status") != 0 && strcmp(path, "/metrics") != 0)
        return http_text(HTTP_NOT_FOUND, "there are /, /status, /metrics, /drain, /kill and /health\n");
    if (!allowed)
        return http_text(HTTP_UNAUTHORIZED, "send the header \"Authorization: Bearer TOKEN\"\n");
    if (acts != request->is_post)
        return http_text(HTTP_WRONG_METHOD, acts ? "use POST\n" : "use GET\n");
    return ask(web, request, acts);
}
