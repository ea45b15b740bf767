// The board is where a process writes, once, a chunk that several peers on its host read. All of them map it.
//
// This is the writer's side: it counts who holds each slot. A link holds a slot from the frame that names it until the
// reader gives it back. When no slot is free, the chunk goes over each link by itself, so nothing waits for the board.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#include "frame.h"
#include "memory.h"

namespace shoal {

constexpr uint32_t kSharedPayloadBytes = 128 << 10;
constexpr uint32_t kBoardSlots = 32;
using Slot = std::byte[kSharedPayloadBytes];

class Board {
 public:
  // The writer's own hold on a slot.
  class Posting {
   public:
    Posting() = default;
    Posting(Board& board, uint32_t slot) : board_(&board), slot_(slot) { board.hold(slot); }
    Posting(Posting&& other) noexcept : board_(std::exchange(other.board_, nullptr)), slot_(other.slot_) {}
    Posting& operator=(Posting&&) = delete;
    ~Posting() {
      if (board_) board_->release(uint32_t{1} << slot_);
    }
    explicit operator bool() const { return board_; }
    Board& board() const { return *board_; }
    uint32_t slot() const { return slot_; }

   private:
    Board* board_ = nullptr;
    uint32_t slot_ = 0;
  };

  explicit Board(Slot* slots) : slots_(slots) {}

  // Empty if the board is full. It takes the lowest free slot, so that few slots are in use, and they stay in cache.
  Posting post(Bytes chunk) {
    const auto slot = static_cast<uint32_t>(std::countr_one(in_use_));
    if (slot == kBoardSlots || chunk.size() > sizeof(Slot)) return {};
    std::memcpy(slots_[slot], chunk.data(), chunk.size());
    return {*this, slot};
  }

  void hold(uint32_t slot) {
    ++holders_[slot];
    in_use_ |= uint32_t{1} << slot;
  }

  // Ends one hold on each slot whose bit is set.
  void release(uint32_t slots) {
    for (; slots; slots &= slots - 1)
      if (const int slot = std::countr_zero(slots); !--holders_[slot]) in_use_ &= ~(uint32_t{1} << slot);
  }

 private:
  Slot* slots_;
  uint32_t in_use_ = 0;
  std::array<uint32_t, kBoardSlots> holders_{};
};

}  // namespace shoal
