#pragma once

#include <string>

namespace shoal {

// "file:line" of the innermost Python frame that is neither torch's nor shoal's. Needs the GIL.
// The string is never freed.
const std::string* call_site();

}  // namespace shoal
