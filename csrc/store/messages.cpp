#include "messages.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace shoal::store {

Parser::Result Parser::feed(std::string_view bytes) {
  while (true) {
    switch (stage_) {
      case Stage::kHeader:
        if (!fill(&request_.header, sizeof request_.header, bytes)) return Result::kIncomplete;
        if (!count_fits()) return Result::kMalformed;
        request_.parts.reserve(request_.header.count);
        stage_ = Stage::kLength;
        break;
      case Stage::kLength:
        if (request_.parts.size() == request_.header.count) {
          return bytes.empty() ? Result::kComplete : Result::kMalformed;
        }
        if (!fill(&part_bytes_, sizeof part_bytes_, bytes)) return Result::kIncomplete;
        total_bytes_ += part_bytes_;
        if (part_bytes_ > next_part_limit() || total_bytes_ > kMaxCallBytes) return Result::kMalformed;
        request_.parts.emplace_back().reserve(part_bytes_);  // address space only, until the bytes come
        stage_ = Stage::kPart;
        break;
      case Stage::kPart: {
        std::string& part = request_.parts.back();
        size_t taken = std::min(bytes.size(), part_bytes_ - part.size());
        part.append(bytes.data(), taken);
        bytes.remove_prefix(taken);
        if (part.size() < part_bytes_) return Result::kIncomplete;
        stage_ = Stage::kLength;
      }
    }
  }
}

Request Parser::take() { return std::exchange(*this, Parser()).request_; }

bool Parser::fill(void* field, size_t field_bytes, std::string_view& bytes) {
  size_t taken = std::min(bytes.size(), field_bytes - filled_);
  std::memcpy(static_cast<char*>(field) + filled_, bytes.data(), taken);
  bytes.remove_prefix(taken);
  filled_ += taken;
  if (filled_ < field_bytes) return false;
  filled_ = 0;
  return true;
}

bool Parser::count_fits() const {
  size_t count = request_.header.count;
  switch (request_.header.op) {
    case Op::kSet:
      return count % 2 == 0 && count / 2 <= kMaxCallKeys;
    case Op::kGet:
    case Op::kCheck:
    case Op::kWait:
      return count <= kMaxCallKeys;
    case Op::kCompareSet:
      return count == 3;
    case Op::kAppend:
    case Op::kPush:
      return count == 2;
    case Op::kAdd:
    case Op::kDelete:
    case Op::kWaitCount:
    case Op::kWaitItem:
    case Op::kPop:
    case Op::kLength:
    case Op::kWatch:
      return count == 1;
    case Op::kCount:
    case Op::kList:
    case Op::kEvents:
    case Op::kHold:
    case Op::kLeave:
      return count == 0;
  }
  return false;
}

size_t Parser::next_part_limit() const {
  size_t index = request_.parts.size();
  switch (request_.header.op) {
    case Op::kSet:
      return index % 2 ? kMaxValueBytes : kMaxKeyBytes;
    case Op::kCompareSet:
    case Op::kAppend:
    case Op::kPush:
      return index ? kMaxValueBytes : kMaxKeyBytes;
    default:
      return kMaxKeyBytes;
  }
}

Reply::Reply(Status status, int64_t number) : pieces_(1) {
  pieces_[0].copied.reserve(64);
  pieces_[0].copied = bytes_of(ReplyHeader{status, 0, number});
}

void Reply::begin_part(size_t bytes) {
  char* field = pieces_[0].copied.data() + offsetof(ReplyHeader, count);
  uint32_t count;
  std::memcpy(&count, field, sizeof count);
  ++count;
  std::memcpy(field, &count, sizeof count);
  if (pieces_.back().shared) pieces_.emplace_back();
  pieces_.back().copied += bytes_of(static_cast<uint32_t>(bytes));
}

void Reply::add(std::string_view part) {
  begin_part(part.size());
  pieces_.back().copied += part;
}

void Reply::add(const Value& part) {
  constexpr size_t kCheaperToCopyBytes = 256;
  if (part->size() <= kCheaperToCopyBytes) return add(*part);
  begin_part(part->size());
  pieces_.back().shared = part;
}

size_t Reply::unsent(std::span<iovec> spans, size_t limit) const {
  size_t used = 0, skip = offset_;
  auto point_at = [&](const std::string& text) {
    size_t skipped = std::min(skip, text.size());
    size_t bytes = std::min(text.size() - skipped, limit);
    skip -= skipped;
    limit -= bytes;
    if (bytes) spans[used++] = {const_cast<char*>(text.data()) + skipped, bytes};
  };
  for (size_t i = piece_; i < pieces_.size() && limit && used + 2 <= spans.size(); ++i) {
    point_at(pieces_[i].copied);
    if (pieces_[i].shared) point_at(*pieces_[i].shared);
  }
  return used;
}

bool Reply::advance(size_t bytes) {
  for (offset_ += bytes; piece_ < pieces_.size(); ++piece_) {
    const Piece& piece = pieces_[piece_];
    size_t piece_bytes = piece.copied.size() + (piece.shared ? piece.shared->size() : 0);
    if (offset_ < piece_bytes) return false;
    offset_ -= piece_bytes;
  }
  return true;
}

}  // namespace shoal::store
