// Requests on their way into the server, and replies on their way out. There is no I/O here.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "wire.h"

namespace shoal::store {

// Shared, so that a reply or a watch holds a large value without a copy.
using Value = std::shared_ptr<std::string>;

template <typename T>
std::string_view bytes_of(const T& plain) {
  return {reinterpret_cast<const char*>(&plain), sizeof plain};
}

struct Request {
  RequestHeader header{};
  std::vector<std::string> parts;
};

// Builds a request from bytes that arrive in any pieces. A request that it completes has the parts that its
// operation needs, each within its limit.
class Parser {
 public:
  enum class Result { kIncomplete, kComplete, kMalformed };

  // Bytes past the end of the request are malformed: a client waits for its reply.
  Result feed(std::string_view bytes);
  Request take();

 private:
  enum class Stage { kHeader, kLength, kPart };

  bool fill(void* field, size_t field_bytes, std::string_view& bytes);
  bool count_fits() const;
  size_t next_part_limit() const;

  Request request_;
  Stage stage_ = Stage::kHeader;
  size_t filled_ = 0;
  uint32_t part_bytes_ = 0;
  size_t total_bytes_ = 0;
};

class Reply {
 public:
  explicit Reply(Status status = Status::kOk, int64_t number = 0);

  void add(std::string_view part);
  void add(const Value& part);

  // Points `spans` at the next unsent bytes, `limit` at most, and returns how many spans it used.
  size_t unsent(std::span<iovec> spans, size_t limit) const;
  // Returns whether all has now been sent.
  bool advance(size_t bytes);

 private:
  struct Piece {
    std::string copied;
    Value shared;  // follows `copied`, if there is one
  };

  void begin_part(size_t bytes);

  std::vector<Piece> pieces_;
  size_t piece_ = 0;
  size_t offset_ = 0;
};

}  // namespace shoal::store
