// RAII wrappers for file descriptors and memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace shoal {

using Bytes = std::span<const std::byte>;

[[noreturn]] void throw_errno(const char* what);

// Grows by one in each forked child.
uint64_t fork_generation();

// A descriptor that a forked child closes at once. Otherwise its copy would keep peers from seeing the parent die.
class Fd {
 public:
  Fd() = default;
  Fd(int fd, const char* what);  // throws `what` with errno if fd is negative
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&&) = delete;
  ~Fd() { close(); }
  void close();
  int get() const { return fd_; }

 private:
  int fd_ = -1;
};

// A memfd of this size, sealed so that no peer can shrink it under a mapping.
int make_shared_memory(size_t bytes);

// The whole of a memfd, mapped.
class Mapping {
 public:
  explicit Mapping(int fd);
  Mapping(const Mapping&) = delete;
  ~Mapping() { close(); }
  void close();
  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::byte* data_;
  size_t size_;
};

// Heap memory aligned to a cache line. Large blocks are reused, as fresh pages cost more than the copy into them.
class Block {
 public:
  Block() = default;
  explicit Block(size_t size);
  explicit Block(Bytes copied);
  Block(Block&& other) noexcept { swap(other); }
  Block& operator=(Block&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Block();
  // Gives the blocks that wait for reuse back to the allocator. False if there were none.
  static bool release_pool();
  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  void swap(Block& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace shoal
