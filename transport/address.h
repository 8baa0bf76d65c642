/* Network addresses, written as host:port or [IPv6]:port. */
#ifndef TRANSPORT_ADDRESS_H
#define TRANSPORT_ADDRESS_H

#include "base/error.h"
#include <netinet/in.h>

enum { ADDRESS_TEXT_SIZE = 80, ADDRESS_CHOICES = 8 };

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t size;
};

struct address_list {
    struct address items[ADDRESS_CHOICES];
    size_t count;
};

/* These two may block on the name service. */
convoy_status address_resolve(const char *text, struct address_list *list, struct error *error);
convoy_status address_resolve_host(const char *host, struct address *address, struct error *error);

/* An address of this host's network interface, of `family` if it has one. */
convoy_status address_of_interface(const char *name, int family, struct address *address,
                                   struct error *error);

/* Numeric addresses only, as peers announce them. Never blocks. */
convoy_status address_parse(const char *text, struct address *address, struct error *error);

/* Returns `out`. */
const char *address_format(const struct address *address, char out[ADDRESS_TEXT_SIZE]);

void address_set_port(struct address *address, uint16_t port);
bool address_is_wildcard(const struct address *address);
bool address_equal(const struct address *a, const struct address *b);

#endif
