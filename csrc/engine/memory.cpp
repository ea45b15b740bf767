#include "memory.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <system_error>
#include <vector>

#include "../common/descriptors.h"

namespace shoal {
namespace {

constexpr size_t kReusedFromBytes = 32 << 10;
constexpr size_t kSpareLimitBytes = 40 << 20;
constexpr size_t kHugePageBytes = 2 << 20;

struct Spare {
  std::byte* data;
  size_t capacity;
};

struct Process {
  std::mutex mutex;  // held across fork, so that the child finds the pool consistent
  std::vector<Spare> spares;  // oldest first, with room for the most that the pool can hold
  size_t spare_bytes = 0;
  uint64_t generation = 0;  // changes only in a child that has one thread
};

// Never destroyed: threads may outlive static destructors.
Process& process = *[] {
  pthread_atfork([] { process.mutex.lock(); }, [] { process.mutex.unlock(); },
                 [] {
                   ++process.generation;
                   process.mutex.unlock();
                 });
  auto* state = new Process;
  state->spares.reserve(kSpareLimitBytes / kReusedFromBytes);
  return state;
}();

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// Frees the oldest spares until the pool holds at most `limit` bytes. Needs the process's mutex.
void trim_spares(size_t limit) {
  auto spare = process.spares.begin();
  for (; process.spare_bytes > limit; ++spare) {
    process.spare_bytes -= spare->capacity;
    std::free(spare->data);
  }
  process.spares.erase(process.spares.begin(), spare);
}

}  // namespace

void throw_errno(const char* what) { throw std::system_error(errno, std::generic_category(), what); }

uint64_t fork_generation() { return process.generation; }

Fd::Fd(int fd, const char* what) : fd_(fd) {
  if (fd < 0) throw_errno(what);
  open_descriptor([fd] { return fd; });
}

void Fd::close() { close_descriptor(fd_); }

int make_shared_memory(size_t bytes) {
  int fd = memfd_create("shoal", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0) throw_errno("cannot create shared memory");
  if (ftruncate(fd, static_cast<off_t>(bytes)) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK)) {
    ::close(fd);
    throw_errno("cannot size shared memory");
  }
  return fd;
}

Mapping::Mapping(int fd) {
  struct stat status;
  if (fstat(fd, &status)) throw_errno("cannot inspect shared memory");
  size_ = static_cast<size_t>(status.st_size);
  void* address = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (address == MAP_FAILED) throw_errno("cannot map shared memory");
  madvise(address, size_, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(address);
}

void Mapping::close() {
  if (data_) munmap(std::exchange(data_, nullptr), size_);
}

Block::Block(size_t size) : size_(size) {
  if (size >= kReusedFromBytes) {
    std::lock_guard lock(process.mutex);
    auto fits = [&](const Spare& spare) { return spare.capacity >= size && spare.capacity / 2 < size; };
    const auto spare = std::find_if(process.spares.rbegin(), process.spares.rend(), fits);
    if (spare != process.spares.rend()) {
      data_ = spare->data;
      capacity_ = spare->capacity;
      process.spare_bytes -= capacity_;
      process.spares.erase(std::next(spare).base());
      return;
    }
  }
  const bool huge = size >= 2 * kHugePageBytes;
  const size_t alignment = huge ? kHugePageBytes : 64;
  capacity_ = round_up(std::max<size_t>(size, 1), alignment);
  data_ = static_cast<std::byte*>(std::aligned_alloc(alignment, capacity_));
  if (!data_ && release_pool()) data_ = static_cast<std::byte*>(std::aligned_alloc(alignment, capacity_));
  if (!data_) throw std::bad_alloc();
  if (huge) madvise(data_, capacity_, MADV_HUGEPAGE);
}

Block::Block(Bytes copied) : Block(copied.size()) {
  if (size_) std::memcpy(data_, copied.data(), size_);
}

Block::~Block() {
  if (capacity_ < kReusedFromBytes || capacity_ > kSpareLimitBytes) {
    std::free(data_);
    return;
  }
  std::lock_guard lock(process.mutex);
  trim_spares(kSpareLimitBytes - capacity_);
  process.spares.push_back({data_, capacity_});
  process.spare_bytes += capacity_;
}

bool Block::release_pool() {
  std::lock_guard lock(process.mutex);
  const bool held_any = process.spare_bytes > 0;
  trim_spares(0);
  return held_any;
}

}  // namespace shoal
