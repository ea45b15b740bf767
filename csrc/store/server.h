// The epoll thread that serves a Service over TCP and a unix socket. It never takes the GIL and never blocks on a
// connection: each gets a bounded number of bytes per turn.
#pragma once

#include <condition_variable>
#include <mutex>

#include "service.h"

namespace shoal::store {

class Server : public std::enable_shared_from_this<Server> {
 public:
  // Serves on its own copies of the two listening sockets.
  Server(int tcp_listener, int unix_listener, const Id& instance, Admits admits, std::string key);
  ~Server();

  void start();
  // Frees the TCP port. Connections stay, and so does the unix socket.
  void close_port();
  // Stops the server once `expected` members have come and all have gone, or none has called for `patience_s`.
  void retire(double patience_s, size_t expected);
  void stop();
  // Returns whether the server has stopped.
  bool wait(double timeout_s);

 private:
  struct Connection {
    int socket = -1;
    bool is_unix = false;
    std::string handshake;  // the Greeting, then as much of the Hello as has arrived
    Time hello_deadline;
    Slot* slot = nullptr;  // null until the handshake has succeeded
    Parser parser;
    bool owed_reply = false;
    std::optional<Reply> reply;
    bool polled_for_writing = false;
  };

  void run();
  void turn(int descriptor, uint32_t events);
  void accept_from(int listener);
  bool make_room();
  void greet(int socket, bool is_unix);
  bool read_hello(Connection& connection);
  bool read_request(Connection& connection);
  bool write_reply(Connection& connection);
  void send_answers();
  void drop(int socket);
  void poll(int operation, int descriptor, uint32_t events);
  void poll_listeners(uint32_t events);
  void close_all();
  Time retirement() const;

  const Greeting greeting_;  // each connection gets a copy, with a fresh nonce
  const std::string key_;

  std::mutex mutex_;  // guards all below; the thread releases it only in epoll_wait
  std::condition_variable stopped_changed_;
  int epoll_ = -1, wakeup_ = -1, tcp_listener_ = -1, unix_listener_ = -1;
  std::unique_ptr<Service> service_ = std::make_unique<Service>();
  std::unordered_map<int, Connection> connections_;
  std::set<std::pair<Time, int>> unproven_;  // connections still in the handshake, by deadline
  std::vector<char> buffer_;
  Time listen_again_ = kNever;
  Time last_call_;
  Time retired_at_ = kNever;
  Clock::duration patience_{};
  size_t expected_ = 0;
  bool stopping_ = false, stopped_ = false;
};

}  // namespace shoal::store
