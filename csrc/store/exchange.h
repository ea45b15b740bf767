// A client's round trip. Connecting, and what to do when a connection fails, are in shoal/_store/session.py.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace shoal::store {

// See shoal/_core/store.pyi.
nanobind::tuple exchange(int socket, uint32_t op, uint64_t sequence, int64_t number, nanobind::list parts,
                         double timeout_s, double patience_s);

}  // namespace shoal::store
