/* The lighthouse over HTTP: the dashboard, its data, metrics and an operator's commands. */
#ifndef LIGHTHOUSE_WEB_H
#define LIGHTHOUSE_WEB_H

#include "lighthouse/service.h"
#include "transport/http_server.h"

/* Outlives the server, which must stop before the lighthouse does. */
struct web {
    struct lighthouse *lighthouse;
    const char *token;
};

/* Takes a `struct web`. */
http_handler web_answer;

/* metrics.c. Prometheus's text for a status, from malloc; or NULL. */
char *metrics_render(const json_t *status);

#endif
