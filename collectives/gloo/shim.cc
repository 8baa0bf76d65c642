/* Gloo's own connect has no handshake and cannot be aborted, and an exception on its thread ends the process.
 * So its pairs are given sockets that are connected already, and are wrapped to catch what they throw. */
#include "collectives/gloo/shim.h"

#include <cstdio>
#include <fcntl.h>
#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/pair.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <system_error>
#include <unistd.h>

namespace tcp = gloo::transport::tcp;

namespace {

int checked(int descriptor) {
    if (descriptor < 0)
        throw std::system_error(errno, std::generic_category());
    return descriptor;
}

/* Keeps Gloo's thread turning. Taking a socket from it waits for its next turn, which is otherwise 10 ms
 * away. */
class Spur final : public tcp::Handler {
  public:
    explicit Spur(tcp::Device &turning) : device(turning), descriptor(checked(eventfd(1, EFD_CLOEXEC))) {
        device.registerDescriptor(descriptor, EPOLLIN, this);
    }
    ~Spur() override {
        std::unique_lock<std::mutex> guard(lock);
        leaving = true;
        left.wait(guard, [this] { return !leaving; });
        close(descriptor);
    }
    /* Gloo's own thread need not wait for a turn, so it is the one to remove the spur. */
    void handleEvents(int /*events*/) override {
        sched_yield();
        std::lock_guard<std::mutex> guard(lock);
        if (!leaving)
            return;
        device.unregisterDescriptor(descriptor, this);
        leaving = false;
        left.notify_one();
    }

  private:
    tcp::Device &device;
    int descriptor;
    std::mutex lock;
    std::condition_variable left;
    bool leaving = false;
};

class Pair final : public tcp::Pair {
  public:
    Pair(tcp::Context *context, tcp::Device *device, int rank, gloo_links *links)
        : tcp::Pair(context, device, rank, tcp::kLargeTimeDuration), owner(links) {
    }

    /* The base class has begun to listen, on loopback. */
    void adopt(int socket) {
        std::lock_guard<std::mutex> guard(m_);
        changeState(CLOSED);
        fd_ = checked(fcntl(socket, F_DUPFD_CLOEXEC, 0));
        sendBufferSize_ = SIZE_MAX; /* Or Gloo would fix the buffer's size, which the kernel tunes better. */
        try {
            handleConnected();
        } catch (...) {
            ::close(fd_);
            throw;
        }
    }

    void shut() {
        std::lock_guard<std::mutex> guard(m_);
        if (state_ != CLOSED)
            changeState(CLOSED);
    }

    void handleEvents(int events) override;

  private:
    gloo_links *owner;
};

class Context final : public tcp::Context {
  public:
    using tcp::Context::Context;

    void adopt(int peer, int socket, gloo_links *links) {
        pairs_[peer] = std::make_unique<Pair>(this, device_.get(), peer, links);
        static_cast<Pair &>(*pairs_[peer]).adopt(socket);
    }

    void shut() {
        for (auto &pair : pairs_)
            if (pair)
                static_cast<Pair &>(*pair).shut();
    }
};

struct Transfer {
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    bool sends;
};

} // namespace

struct gloo_links {
    std::shared_ptr<tcp::Device> device;
    std::shared_ptr<Context> context;

    std::mutex lock; /* Guards changes to all that follows. */
    std::vector<Transfer> transfers;
    std::atomic<bool> failed{false};
    char error[256] = "";

    void fail(const char *text) noexcept {
        std::lock_guard<std::mutex> guard(lock);
        if (!failed)
            snprintf(error, sizeof error, "%s", text);
        failed = true;
        for (Transfer &transfer : transfers)
            transfer.sends ? transfer.buffer->abortWaitSend() : transfer.buffer->abortWaitRecv();
    }

    template <typename Action> bool attempt(Action action) noexcept {
        try {
            action();
        } catch (const std::exception &exception) {
            fail(exception.what());
        } catch (...) {
            fail("an unknown exception");
        }
        return !failed;
    }

    void forget_transfers() noexcept {
        std::vector<Transfer> over; /* Destroying one waits for Gloo's thread, which may want the lock. */
        std::lock_guard<std::mutex> guard(lock);
        over.swap(transfers);
    }
};

void Pair::handleEvents(int events) {
    /* The base class returns at once if the pair is busy, and would be called again at once. */
    if (!m_.try_lock()) {
        sched_yield();
        return;
    }
    m_.unlock();
    if (!owner->attempt([&] { tcp::Pair::handleEvents(events); }) && m_.try_lock()) {
        if (state_ != CLOSED)
            changeState(CLOSED);
        m_.unlock();
    }
}

gloo_links *gloo_create(void) {
    return new (std::nothrow) gloo_links;
}

void gloo_destroy(gloo_links *links) {
    gloo_leave(links);
    delete links;
}

const char *gloo_error(const gloo_links *links) {
    return links->error;
}

bool gloo_adopt(gloo_links *links, int self, int size, const int *sockets) {
    return links->attempt([&] {
        tcp::attr loopback;
        loopback.hostname = "127.0.0.1";
        if (!links->device)
            links->device = std::static_pointer_cast<tcp::Device>(tcp::CreateDevice(loopback));
        Spur spur(*links->device);
        links->context = std::make_shared<Context>(links->device, self, size);
        for (int peer = 0; peer < size; peer++)
            if (peer != self)
                links->context->adopt(peer, sockets[peer], links);
    });
}

void gloo_post(gloo_links *links, bool sends, int peer, void *data, size_t size) {
    links->attempt([&] {
        auto created = links->context->createUnboundBuffer(data, size);
        auto &buffer = *created;
        {
            std::lock_guard<std::mutex> guard(links->lock);
            if (links->failed)
                return;
            links->transfers.push_back({std::move(created), sends});
        }
        sends ? buffer.send(peer, 0) : buffer.recv(peer, 0);
    });
}

bool gloo_flush(gloo_links *links) {
    bool whole = links->attempt([&] {
        for (Transfer &transfer : links->transfers)
            if (!links->failed)
                transfer.sends ? transfer.buffer->waitSend(tcp::kLargeTimeDuration)
                               : transfer.buffer->waitRecv(tcp::kLargeTimeDuration);
    });
    if (whole)
        links->forget_transfers();
    return whole;
}

void gloo_interrupt(gloo_links *links) {
    links->fail("it was interrupted");
}

void gloo_leave(gloo_links *links) {
    if (links->context) {
        std::unique_ptr<Spur> spur;
        links->attempt([&] { spur = std::make_unique<Spur>(*links->device); });
        links->context->shut();
    }
    links->forget_transfers();
    links->context.reset();
    links->failed = false;
}
