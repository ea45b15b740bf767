// Sends and recvs that wait for their match. Each is found in logarithmic time, whatever the order of tags.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <tuple>

#include "link.h"

namespace shoal {

constexpr int kAnyPeer = -1;

// The eager sends and the offers that have arrived before their recvs.
class UnmatchedSends {
 public:
  void add(ReceivedPtr send) {
    const auto tag = static_cast<int64_t>(send->frame.signature);
    const int peer = send->from;
    std::set<Arrival> node{{tag, ++arrivals_, peer}};  // made first, so that a failed allocation changes nothing
    by_peer_.emplace(Key{tag, peer, arrivals_}, std::move(send));
    by_arrival_.merge(node);
  }

  // The oldest with this tag, from this peer or from any. Null if there is none.
  ReceivedPtr take(int64_t tag, int peer) {
    if (peer == kAnyPeer) {
      const auto oldest = by_arrival_.lower_bound({tag, 0, 0});
      if (oldest == by_arrival_.end()) return nullptr;
      peer = std::get<int>(*oldest);
    }
    const auto found = by_peer_.lower_bound({tag, peer, 0});
    if (found == by_peer_.end() || found->first >= Key{tag, peer + 1, 0}) return nullptr;
    return remove(found);
  }

  ReceivedPtr take_any() { return by_peer_.empty() ? nullptr : remove(by_peer_.begin()); }

 private:
  using Key = std::tuple<int64_t, int, uint64_t>;      // tag, peer, arrival
  using Arrival = std::tuple<int64_t, uint64_t, int>;  // tag, arrival, peer

  ReceivedPtr remove(std::map<Key, ReceivedPtr>::iterator entry) {
    const auto [tag, peer, arrival] = entry->first;
    by_arrival_.erase({tag, arrival, peer});
    return std::move(by_peer_.extract(entry).mapped());
  }

  std::map<Key, ReceivedPtr> by_peer_;
  std::set<Arrival> by_arrival_;
  uint64_t arrivals_ = 0;
};

struct Op;

// The recvs that were posted before their sends arrived.
class UnmatchedRecvs {
 public:
  using Key = std::tuple<int64_t, int, uint64_t>;  // tag, peer or kAnyPeer, the op's id

  void add(const Key& key, std::shared_ptr<Op> recv) { recvs_.emplace(key, std::move(recv)); }
  void remove(const Key& key) { recvs_.erase(key); }

  // The oldest that takes this tag from this peer. Null if there is none.
  const Op* peek(int64_t tag, int peer) {
    const auto found = find(tag, peer);
    return found == recvs_.end() ? nullptr : found->second.get();
  }

  std::shared_ptr<Op> take(int64_t tag, int peer) {
    const auto found = find(tag, peer);
    return found == recvs_.end() ? nullptr : std::move(recvs_.extract(found).mapped());
  }

 private:
  using Recvs = std::map<Key, std::shared_ptr<Op>>;

  Recvs::iterator find(int64_t tag, int peer) {
    auto oldest = recvs_.end();
    for (int source : {peer, kAnyPeer}) {
      const auto found = recvs_.lower_bound({tag, source, 0});
      if (found == recvs_.end() || found->first >= Key{tag, source + 1, 0}) continue;
      if (oldest == recvs_.end() || std::get<uint64_t>(found->first) < std::get<uint64_t>(oldest->first))
        oldest = found;
    }
    return oldest;
  }

  Recvs recvs_;
};

}  // namespace shoal
