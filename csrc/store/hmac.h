// HMAC-SHA-256 (RFC 2104, FIPS 180-4). The server cannot use Python's, as it never takes the GIL, and one
// function is not worth a link to OpenSSL. Clients do use Python's, so each connection checks this one.
#pragma once

#include <string_view>

#include "wire.h"

namespace shoal::store {

Digest hmac(std::string_view key, std::string_view message);

// Takes the same time wherever the two differ.
bool same_digest(const Digest& a, const Digest& b);

}  // namespace shoal::store
