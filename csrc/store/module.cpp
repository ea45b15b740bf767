// shoal._core.store. Its interface is described in shoal/_core/store.pyi.
#include <nanobind/nanobind.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>

#include "../common/gil.h"
#include "exchange.h"
#include "server.h"

namespace nb = nanobind;

namespace shoal::store {
namespace {

// A server as Python holds it. In a forked child, which has neither its thread nor its sockets, it does nothing.
class Handle {
 public:
  Handle(int tcp_listener, int unix_listener, nb::bytes instance, uint8_t admits, nb::bytes key) {
    Id id;
    if (instance.size() != id.size()) throw nb::value_error("an instance is 16 bytes");
    std::memcpy(id.data(), instance.data(), id.size());
    std::string secret(key.c_str(), key.size());
    auto server = std::make_shared<Server>(tcp_listener, unix_listener, id, Admits(admits), std::move(secret));
    server->start();
    server_ = server;
  }

  // The server's thread owns it, so it is gone once it has stopped.
  std::shared_ptr<Server> server() const { return getpid() == pid_ ? server_.lock() : nullptr; }

  template <typename Action>
  void with_server(Action&& action) const {
    if (auto running = server()) without_gil([&] { action(*running); });
  }

 private:
  std::weak_ptr<Server> server_;
  pid_t pid_ = getpid();
};

struct Awaited {
  Handle handle;
  double patience_s;
  size_t expected;
};

// Guarded by the GIL, and read at exit when Python has no threads left. Never destroyed.
std::list<Awaited>& awaited_at_exit = *new std::list<Awaited>;

// This runs after Python has finalized. So the exit status is known, and the process's other connections (such as
// gloo's) have closed: no peer waits on a rank that stays only to serve its store.
void wait_for_servers(int status, void*) {
  if (status != 0) return;
  for (const Awaited& awaited : awaited_at_exit) {
    if (auto server = awaited.handle.server()) server->retire(awaited.patience_s, awaited.expected);
  }
  for (const Awaited& awaited : awaited_at_exit) {
    auto server = awaited.handle.server();
    if (!server || server->wait(10)) continue;
    std::fputs("shoal: this process is done, and stays to serve its store to the clients that still use it.\n", stderr);
    while (!server->wait(3600)) continue;
  }
}

}  // namespace
}  // namespace shoal::store

NB_MODULE(store, m) {
  using namespace shoal::store;
  on_exit(wait_for_servers, nullptr);
  nb::set_leak_warnings(false);  // a daemon thread may well hold a server when Python exits

  m.def("exchange", &exchange);
  nb::class_<Handle>(m, "Server")
      .def(nb::init<int, int, nb::bytes, uint8_t, nb::bytes>())
      .def("stop", [](const Handle& self) { self.with_server([](Server& server) { server.stop(); }); })
      .def("close_port", [](const Handle& self) { self.with_server([](Server& server) { server.close_port(); }); })
      .def("retire",
           [](const Handle& self, double patience_s, size_t expected) {
             self.with_server([&](Server& server) { server.retire(patience_s, expected); });
           })
      .def("retire_at_exit",
           [](const Handle& self, double patience_s, size_t expected) {
             auto server = self.server();
             awaited_at_exit.remove_if([&](const Awaited& other) {
               return !other.handle.server() || other.handle.server() == server;
             });
             awaited_at_exit.push_back({self, patience_s, expected});
           })
      .def("wait", [](const Handle& self, double timeout_s) {
        bool stopped = true;
        self.with_server([&](Server& server) { stopped = server.wait(timeout_s); });
        return stopped;
      });
}
