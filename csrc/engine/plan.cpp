// Checks a plan, and works out what the engine would otherwise ask of it in every pass.
#include "plan.h"

#include <map>
#include <stdexcept>
#include <tuple>
#include <unordered_map>

#include "frame.h"

namespace shoal {
namespace {

void check(const Plan& plan, const Step& step, bool in_opening) {
  if (step.sources.empty() || (in_opening && step.width))
    throw std::invalid_argument("a step needs a source, and an opening carries no data");
  if (step.target.where == Place::kPeer && (step.sources.size() > 1 || step.sources[0].where == Place::kPeer))
    throw std::invalid_argument("a send takes one local source");
  if (step.sources.size() > 1 && step.bytes && !plan.kernel) throw std::invalid_argument("a reduction needs a kernel");
  if (step.width > std::min<uint64_t>(plan.stride, kMaxPayloadBytes)) throw std::invalid_argument("a step is too wide");
}

void add_needs(Plan& plan, const Step& step, const Place& place) {
  if (place.where == Place::kBuffer && step.bytes) plan.buffers = std::max(plan.buffers, place.index + 1);
  if (place.where == Place::kPeer) plan.peers.push_back(place.index);
  if (place.where == Place::kScratch)
    plan.scratch_bytes = std::max(plan.scratch_bytes, (place.position + step.chunk_size(0) + 63) / 64 * 64);
}

void find_twins(Stage& stage) {
  std::map<std::tuple<Place::Where, uint32_t, uint64_t, uint64_t, uint32_t>, int> latest;  // by what is sent
  for (int i = 0; i < std::ssize(stage); ++i) {
    Step& step = stage[i];
    if (step.target.where != Place::kPeer) continue;
    const Place& source = step.sources[0];
    const auto [entry, is_new] = latest.try_emplace({source.where, source.index, source.position, step.bytes, step.width}, i);
    if (is_new) continue;
    Step& before = stage[entry->second];
    if (before.first_twin < 0) before.first_twin = entry->second;
    step.first_twin = before.first_twin;
    before.next_twin = entry->second = i;
  }
}

// Pairs each reduction that ends a pass with a send that begins one, to the first peer whose chunk it reduces.
void find_refills(const Stage& first, Stage& last) {
  std::unordered_multimap<uint32_t, int> sends;  // by rank
  for (int i = 0; const Step& step : first) {
    if (step.target.where == Place::kPeer && step.sources[0].where == Place::kBuffer && step.first_twin < 0)
      sends.emplace(step.target.index, i);
    ++i;
  }
  for (Step& step : last) {
    const auto from = std::ranges::find(step.sources, Place::kPeer, &Place::where);
    if (step.sources.size() < 2 || from == step.sources.end()) continue;
    if (const auto send = sends.extract(from->index)) step.refill = send.mapped();
  }
}

}  // namespace

void Plan::complete() {
  if (stride == 0 || lanes == 0) throw std::invalid_argument("a plan needs a stride and a lane");
  for (const auto* stages : {&opening, &body}) {
    for (const Stage& stage : *stages) {
      for (const Step& step : stage) {
        check(*this, step, stages == &opening);
        passes = std::max(passes, (step.bytes + stride - 1) / stride);
        add_needs(*this, step, step.target);
        for (const Place& source : step.sources) add_needs(*this, step, source);
      }
    }
  }
  std::ranges::sort(peers);
  peers.erase(std::ranges::unique(peers).begin(), peers.end());
  ranks = peers.empty() ? 0 : peers.back() + 1;
  std::ranges::for_each(body, find_twins);
  if (passes > lanes && !body.empty()) find_refills(body.front(), body.back());
}

}  // namespace shoal
