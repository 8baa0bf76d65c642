#include "transport/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

static convoy_status look_up(const char *host, int flags, struct address_list *list, struct error *error) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags}, *found = NULL;
    int code = getaddrinfo(host, NULL, &hints, &found);
    if (code)
        return fail(error, CONVOY_UNREACHABLE, "cannot resolve the host name \"%s\": %s", host,
                    gai_strerror(code));
    *list = (struct address_list){0};
    for (const struct addrinfo *at = found; at && list->count < ADDRESS_CHOICES; at = at->ai_next) {
        struct address *address = &list->items[list->count++];
        address->size = at->ai_addrlen;
        memcpy(&address->v6, at->ai_addr, at->ai_addrlen);
    }
    freeaddrinfo(found);
    return CONVOY_OK;
}

static convoy_status split_and_look_up(const char *text, int flags, struct address_list *list,
                                       struct error *error) {
    const char *start = text + strspn(text, " \t"), *colon = strrchr(start, ':');
    size_t length = colon ? (size_t)(colon - start) : 0;
    bool bracketed = length > 2 && start[0] == '[' && colon[-1] == ']';
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)(bracketed ? length - 2 : length), start + bracketed);
    uint64_t port = 0;
    if (!length || !text_to_number(colon + 1, &port) || port > UINT16_MAX ||
        (!bracketed && strpbrk(host, ":/")))
        return fail(error, CONVOY_INVALID,
                    "\"%s\" is not an address; write host:port or [IPv6]:port, such as 127.0.0.1:29510",
                    text);
    if (look_up(host, flags, list, error))
        return error->status;
    for (size_t i = 0; i < list->count; i++)
        address_set_port(&list->items[i], (uint16_t)port);
    return CONVOY_OK;
}

convoy_status address_resolve(const char *text, struct address_list *list, struct error *error) {
    return split_and_look_up(text, 0, list, error);
}

convoy_status address_resolve_host(const char *host, struct address *address, struct error *error) {
    struct address_list list;
    if (look_up(host, 0, &list, error))
        return error->status;
    *address = list.items[0];
    return CONVOY_OK;
}

convoy_status address_parse(const char *text, struct address *address, struct error *error) {
    struct address_list list;
    if (split_and_look_up(text, AI_NUMERICHOST, &list, error))
        return error->status;
    *address = list.items[0];
    return CONVOY_OK;
}

const char *address_format(const struct address *address, char out[ADDRESS_TEXT_SIZE]) {
    char host[64] = "?", port[8] = "?";
    getnameinfo(&address->any, address->size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(out, ADDRESS_TEXT_SIZE, address->any.sa_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    return out;
}

void address_set_port(struct address *address, uint16_t port) {
    *(address->any.sa_family == AF_INET6 ? &address->v6.sin6_port : &address->v4.sin_port) = htons(port);
}

bool address_is_wildcard(const struct address *address) {
    return address->any.sa_family == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr)
                                              : address->v4.sin_addr.s_addr == INADDR_ANY;
}

/* gRPC reaches IPv4 hosts through IPv6 sockets, so both spellings of an address must compare equal. */
static struct sockaddr_in6 as_v6(const struct address *address) {
    if (address->any.sa_family == AF_INET6)
        return address->v6;
    struct sockaddr_in6 mapped = {.sin6_port = address->v4.sin_port,
                                  .sin6_addr.s6_addr = {[10] = 0xff, 0xff}};
    memcpy(&mapped.sin6_addr.s6_addr[12], &address->v4.sin_addr, 4);
    return mapped;
}

bool address_equal(const struct address *a, const struct address *b) {
    struct sockaddr_in6 x = as_v6(a), y = as_v6(b);
    return x.sin6_port == y.sin6_port && IN6_ARE_ADDR_EQUAL(&x.sin6_addr, &y.sin6_addr);
}

convoy_status address_of_interface(const char *name, int family, struct address *address,
                                   struct error *error) {
    struct ifaddrs *all = NULL;
    *address = (struct address){0};
    getifaddrs(&all);
    for (const struct ifaddrs *each = all; each && address->any.sa_family != family; each = each->ifa_next) {
        const struct sockaddr *found = each->ifa_addr;
        bool usable =
            found && (found->sa_family == AF_INET ||
                      (found->sa_family == AF_INET6 && !((const struct sockaddr_in6 *)found)->sin6_scope_id));
        if (usable && !strcmp(each->ifa_name, name) && (!address->size || found->sa_family == family)) {
            address->size = found->sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
            memcpy(&address->v6, found, address->size);
        }
    }
    freeifaddrs(all);
    return address->size
               ? CONVOY_OK
               : fail(error, CONVOY_INVALID, "this host has no interface \"%s\" with an address", name);
}
