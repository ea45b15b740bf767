#include "exchange.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "../common/gil.h"
#include "messages.h"

namespace nb = nanobind;

namespace shoal::store {
namespace {

double now_s() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

bool has_several_cores() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) > 1;
}

[[noreturn]] void raise_errno(int number) {
  errno = number;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

// The socket blocks, with a short timeout of its own, so a prompt reply costs no call of poll.
class Stream {
 public:
  Stream(int socket, double patience_s) : socket_(socket), patience_s_(patience_s) {}

  // Also waits for the reply to begin, which saves taking the GIL in between.
  void send_last(std::string_view bytes) {
    ssize_t sent = 0, received = 0;
    without_gil([&] {
      sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (sent == static_cast<ssize_t>(bytes.size())) received = read(buffer_.data(), buffer_.size());
    });
    // A failure of either call recurs in the loops, which deal with it.
    send(bytes.substr(std::max<ssize_t>(sent, 0)));
    if (received < 0) raise_pending_signal();
    unread_ = {buffer_.data(), static_cast<size_t>(std::max<ssize_t>(received, 0))};
  }

  void send(std::string_view bytes) {
    while (!bytes.empty()) {
      bytes.remove_prefix(move(POLLOUT, [&] { return ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }));
    }
  }

  void receive(void* destination, size_t bytes) {
    char* next = static_cast<char*>(destination);
    while (bytes) {
      size_t taken;
      if (unread_.empty() && bytes >= buffer_.size()) {
        taken = move(POLLIN, [&] { return fill(next, bytes); });
      } else {
        if (unread_.empty()) {
          unread_ = {buffer_.data(), move(POLLIN, [&] { return read(buffer_.data(), buffer_.size()); })};
        }
        taken = unread_.copy(next, bytes);
        unread_.remove_prefix(taken);
      }
      next += taken;
      bytes -= taken;
    }
  }

 private:
  // A server on this host answers sooner than a sleeping thread wakes, so this spins for about that long first.
  ssize_t read(char* destination, size_t bytes) const {
    constexpr double kSpinS = 30e-6;
    static const bool has_spare_core = has_several_cores();
    for (double end_s = now_s() + kSpinS; has_spare_core && now_s() < end_s;) {
      ssize_t received = recv(socket_, destination, bytes, MSG_DONTWAIT);
      if (received >= 0 || errno != EAGAIN) return received;
    }
    return recv(socket_, destination, bytes, 0);
  }

  // Reads many pieces for one release of the GIL, but not so many that Ctrl-C has to wait.
  ssize_t fill(char* destination, size_t bytes) const {
    const double end_s = now_s() + 0.05;
    size_t filled = 0;
    do {
      ssize_t received = read(destination + filled, bytes - filled);
      if (received <= 0) return filled ? filled : received;
      filled += received;
    } while (filled < bytes && now_s() < end_s);
    return filled;
  }

  // Repeats a system call until it moves some bytes.
  template <typename Syscall>
  size_t move(short readiness, Syscall&& call) {
    while (true) {
      ssize_t bytes = 0;
      int error = 0;
      without_gil([&] {
        bytes = call();
        error = errno;
      });
      raise_pending_signal();
      if (bytes > 0) {
        last_progress_s_ = now_s();
        return bytes;
      }
      if (bytes == 0) raise_errno(ECONNRESET);
      if (error != EAGAIN && error != EINTR) raise_errno(error);
      await(readiness);
    }
  }

  void await(short readiness) {
    // The main thread wakes now and then, for a signal that the kernel gave to another. The rest sleep through.
    const double longest_s = syscall(SYS_gettid) == getpid() ? 0.25 : 3600;
    pollfd awaited{socket_, readiness, 0};
    while (true) {
      double left_s = last_progress_s_ + patience_s_ - now_s();
      int ready = 0;
      without_gil([&] { ready = poll(&awaited, 1, std::ceil(std::clamp(left_s, 0.0, longest_s) * 1000)); });
      raise_pending_signal();
      if (ready > 0) return;
      if (left_s <= 0) raise_errno(ETIME);
    }
  }

  const int socket_;
  const double patience_s_;
  double last_progress_s_ = now_s();
  std::array<char, 32 << 10> buffer_;
  std::string_view unread_;
};

}  // namespace

nb::tuple exchange(int socket, uint32_t op, uint64_t sequence, int64_t number, nb::list parts, double timeout_s,
                   double patience_s) {
  constexpr size_t kCheaperToCopyBytes = 64 << 10;
  Stream stream(socket, patience_s);
  int64_t timeout_ms = timeout_s < 1e12 ? std::ceil(std::max(timeout_s, 0.0) * 1000) : -1;
  RequestHeader request{Op(op), static_cast<uint32_t>(parts.size()), sequence, number, timeout_ms};
  std::string pending(bytes_of(request));
  for (nb::handle part : parts) {
    char* data;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(part.ptr(), &data, &length) < 0) throw nb::python_error();
    std::string_view bytes(data, length);
    pending += bytes_of(static_cast<uint32_t>(length));
    if (bytes.size() <= kCheaperToCopyBytes) {
      pending += bytes;
    } else {
      stream.send(pending);
      stream.send(bytes);
      pending.clear();
    }
  }
  stream.send_last(pending);

  ReplyHeader header;
  stream.receive(&header, sizeof header);
  nb::list answer;
  for (uint32_t i = 0; i < header.count; ++i) {
    uint32_t length;
    stream.receive(&length, sizeof length);
    if (length > kMaxValueBytes) raise_errno(EPROTO);
    nb::object part = nb::steal(PyBytes_FromStringAndSize(nullptr, length));
    if (!part.is_valid()) throw nb::python_error();
    stream.receive(PyBytes_AS_STRING(part.ptr()), length);
    answer.append(part);
  }
  return nb::make_tuple(static_cast<uint32_t>(header.status), header.number, answer);
}

}  // namespace shoal::store
