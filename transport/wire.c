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
           strlen(addresses->snapshots) < ADDRESS_LIMIT && strlen(addresses->inside) < ADDRESS_LIMIT;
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
    if (!quorum)
        return NULL;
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

static const char *check_order(const Wire__Order *order) {
    switch (order->body_case) {
    case WIRE__ORDER__BODY_START:
        return check_quorum(order->start->quorum);
    case WIRE__ORDER__BODY_VERDICT:
        return check_quorum(order->verdict->replay);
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

Wire__Order *wire_read_order(const uint8_t *data, size_t size, const char **problem) {
    Wire__Order *order = wire__order__unpack(NULL, size, data);
    *problem = order ? check_order(order) : "the bytes are not an order";
    return unless_problem(order, *problem);
}
