#include "transport/wire.h"

#include "base/bounds.h"
#include "base/error.h"
#include "base/secret.h"
#include <stdlib.h>
#include <string.h>

enum { ADDRESS_LIMIT = 512 };

struct packet wire_pack(const ProtobufCMessage *message) {
    struct packet packet = {.size = protobuf_c_message_get_packed_size(message)};
    packet.data = malloc(packet.size + 1);
    if (packet.data)
        protobuf_c_message_pack(message, packet.data);
    return packet;
}

void *wire_copy(const ProtobufCMessage *message) {
    struct packet packet = wire_pack(message);
    void *copy =
        packet.data ? protobuf_c_message_unpack(message->descriptor, NULL, packet.size, packet.data) : NULL;
    free(packet.data);
    return copy;
}

void wire_free(void *message) {
    protobuf_c_message_free_unpacked(message, NULL);
}

struct tag tag_from_wire(const Wire__Tag *tag) {
    return tag ? (struct tag){tag->run, tag->steps, tag->quorum, tag->batches} : (struct tag){0};
}

Wire__Tag tag_to_wire(struct tag tag) {
    return (Wire__Tag){PROTOBUF_C_MESSAGE_INIT(&wire__tag__descriptor), tag.run, tag.steps, tag.quorum,
                       tag.batches};
}

static bool addresses_fit(const Wire__Addresses *addresses) {
    return addresses && strlen(addresses->across) < ADDRESS_LIMIT &&
           strlen(addresses->snapshots) < ADDRESS_LIMIT && strlen(addresses->inside) < ADDRESS_LIMIT &&
           strlen(addresses->pin) < ADDRESS_LIMIT;
}

static const char *check_report(const Wire__Report *report) {
    if (!report || (unsigned)report->phase > WIRE__PHASE__PHASE_GONE ||
        (unsigned)report->cause > WIRE__CAUSE__CAUSE_HEAL)
        return "a report has no known phase or cause";
    if (report->n_accused > MAX_REPLICAS || report->quorum_size > MAX_REPLICAS ||
        strlen(report->detail) >= TEXT_SIZE)
        return "a report is too large";
    return NULL;
}

static const char *check_hello(const Wire__Hello *hello) {
    const Wire__Settings *settings = hello->settings;
    if (hello->version != WIRE_VERSION)
        return "the two sides speak different protocol versions; run the same release of Convoy on both";
    if (!text_is_name(hello->job, NAME_SIZE) || !text_is_name(hello->replica, NAME_SIZE))
        return "the names of a job and a replica must be 1 to 128 bytes of printable UTF-8";
    if (!settings || settings->ranks > MAX_RANKS || hello->rank >= settings->ranks)
        return "the rank is outside the replica";
    if (!settings->min_replicas || settings->heartbeat_timeout_ms < MIN_HEARTBEAT_TIMEOUT_MS ||
        settings->stall_timeout_ms < settings->heartbeat_timeout_ms ||
        !text_is_name(settings->backend, NAME_SIZE))
        return "the settings are out of range";
    if (!hello->process || !addresses_fit(hello->addresses) || strlen(hello->family_secret) >= SECRET_SIZE)
        return "the process id, addresses or secret are missing or too long";
    return check_report(hello->report);
}

static const char *check_request(const Wire__Request *request) {
    switch (request->body_case) {
    case WIRE__REQUEST__BODY_HELLO:
        return check_hello(request->hello);
    case WIRE__REQUEST__BODY_REPORT:
        return check_report(request->report);
    case WIRE__REQUEST__BODY_HEARTBEAT:
    case WIRE__REQUEST__BODY_COMMAND:
        return NULL;
    default:
        return "the request is of no known kind";
    }
}

static const char *check_quorum(const Wire__Quorum *quorum) {
    if (!quorum->id || quorum->n_members > MAX_REPLICAS || quorum->self >= quorum->n_members ||
        quorum->n_siblings > MAX_RANKS || strlen(quorum->secret) >= SECRET_SIZE)
        return "a quorum's id, size or secret is out of range";
    for (size_t i = 0; i < quorum->n_members; i++) {
        const Wire__Member *member = quorum->members[i];
        if (!addresses_fit(member->addresses) || member->source > quorum->n_members ||
            member->source == i + 1)
            return "a member's addresses or source are out of range";
    }
    return NULL;
}

static bool fits_base(const Wire__Quorum *quorum, const Wire__Quorum *base) {
    if (!base || base->id != quorum->follows || quorum->n_dropped > base->n_members)
        return false;
    size_t size = base->n_members - quorum->n_dropped + quorum->n_members;
    for (size_t i = 0; i < quorum->n_dropped; i++)
        if (quorum->dropped[i] >= base->n_members || (i && quorum->dropped[i] <= quorum->dropped[i - 1]))
            return false;
    for (size_t i = 0; i < quorum->n_members; i++)
        if (quorum->members[i]->place >= size ||
            (i && quorum->members[i]->place <= quorum->members[i - 1]->place))
            return false;
    return true;
}

/* Moves the members that stay out of `base`. */
static const char *expand(Wire__Quorum *quorum, Wire__Quorum *base) {
    if (!fits_base(quorum, base))
        return "a quorum does not follow from the one before it";
    size_t size = base->n_members - quorum->n_dropped + quorum->n_members;
    Wire__Member **members = calloc(size + 1, sizeof(Wire__Member *));
    if (!members)
        return "out of memory";
    for (size_t place = 0, sent = 0, old = 0, dropped = 0; place < size; place++) {
        if (sent < quorum->n_members && quorum->members[sent]->place == place) {
            members[place] = quorum->members[sent++];
            continue;
        }
        for (; dropped < quorum->n_dropped && quorum->dropped[dropped] == old; dropped++)
            old++;
        members[place] = base->members[old];
        members[place]->idle = false;
        members[place]->source = 0;
        base->members[old++] = NULL;
    }
    free(quorum->members);
    quorum->members = members;
    quorum->n_members = size;
    return NULL;
}

static const char *take_quorum(Wire__Quorum *quorum, Wire__Quorum **last) {
    if (!quorum)
        return NULL;
    const char *problem = quorum->follows ? expand(quorum, *last) : NULL;
    problem = problem ? problem : check_quorum(quorum);
    wire_free(*last);
    *last = problem ? NULL : wire_copy(&quorum->base);
    return problem;
}

static const char *check_order(const Wire__Order *order, Wire__Quorum **last) {
    switch (order->body_case) {
    case WIRE__ORDER__BODY_START:
        return take_quorum(order->start->quorum, last);
    case WIRE__ORDER__BODY_VERDICT:
        return take_quorum(order->verdict->replay, last);
    case WIRE__ORDER__BODY_FAMILY:
        return strlen(order->family->secret) < SECRET_SIZE ? NULL : "a secret is too long";
    case WIRE__ORDER__BODY_DISMISSAL: {
        uint32_t status = order->dismissal->status;
        bool ends_loop = status == CONVOY_LEFT || (status >= CONVOY_INVALID && status <= CONVOY_FAILED);
        return ends_loop ? NULL : "a dismissal has no known status";
    }
    case WIRE__ORDER__BODY__NOT_SET:
        return "the order is of no known kind";
    default:
        return NULL;
    }
}

static void *unless_problem(void *message, const char *problem) {
    if (!problem)
        return message;
    wire_free(message);
    return NULL;
}

Wire__Request *wire_read_request(const uint8_t *data, size_t size, const char **problem) {
    Wire__Request *request = wire__request__unpack(NULL, size, data);
    *problem = request ? check_request(request) : "the bytes are not a request";
    return unless_problem(request, *problem);
}

Wire__Order *wire_read_order(const uint8_t *data, size_t size, Wire__Quorum **last, const char **problem) {
    Wire__Order *order = wire__order__unpack(NULL, size, data);
    *problem = order ? check_order(order, last) : "the bytes are not an order";
    return unless_problem(order, *problem);
}
