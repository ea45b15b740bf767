// The file descriptors of this process's servers. A forked child closes them all, or it would keep a dead
// parent's port taken and its clients waiting.
#pragma once

#include <functional>

namespace shoal::store {

// Calls `open` while no fork can happen, and returns its result with its errno.
int open_descriptor(const std::function<int()>& open);
// Sets `descriptor` to -1, and does nothing if it already is.
void close_descriptor(int& descriptor);

}  // namespace shoal::store
