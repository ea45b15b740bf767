#include "exchange.h"

#include <sys/socket.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "gil.h"
#include "messages.h"

namespace nb = nanobind;

namespace shoal::store {
namespace {

double now_s() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

[[noreturn]] void raise_errno(int number) {
  errno = number;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

// The socket blocks, with a short timeout of its own. That costs one system call fewer than polling, and still
// lets this thread look at the clock, and at signals that another thread received.
class Stream {
 public:
  Stream(int socket, double patience_s) : socket_(socket), patience_s_(patience_s) {}

  // Also waits for the reply to begin, which saves taking the GIL in between.
  void send_last(std::string_view bytes) {
    ssize_t sent = 0, received = 0;
    without_gil([&] {
      sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (sent == static_cast<ssize_t>(bytes.size())) received = recv(socket_, buffer_.data(), buffer_.size(), 0);
    });
    // A failure of either call recurs in the loops, which deal with it.
    send(bytes.substr(std::max<ssize_t>(sent, 0)));
    if (received < 0) raise_pending_signal();
    unread_ = {buffer_.data(), static_cast<size_t>(std::max<ssize_t>(received, 0))};
  }

  void send(std::string_view bytes) {
    while (!bytes.empty()) {
      bytes.remove_prefix(move([&] { return ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }));
    }
  }

  void receive(void* destination, size_t bytes) {
    char* next = static_cast<char*>(destination);
    while (bytes) {
      size_t taken;
      if (unread_.empty() && bytes >= buffer_.size()) {
        taken = move([&] { return recv(socket_, next, bytes, MSG_WAITALL); });
      } else {
        if (unread_.empty()) {
          unread_ = {buffer_.data(), move([&] { return recv(socket_, buffer_.data(), buffer_.size(), 0); })};
        }
        taken = unread_.copy(next, bytes);
        unread_.remove_prefix(taken);
      }
      next += taken;
      bytes -= taken;
    }
  }

 private:
  // Repeats a system call until it moves some bytes.
  template <typename Call>
  size_t move(Call&& call) {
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
      if (now_s() - last_progress_s_ > patience_s_) raise_errno(ETIME);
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
  std::string pending(bytes_of(RequestHeader{Op(op), static_cast<uint32_t>(parts.size()), sequence, number, timeout_ms}));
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
