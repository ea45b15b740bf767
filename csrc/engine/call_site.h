#pragma once

#include <string>
#include <string_view>

namespace shoal {

// "file:line" of the innermost Python frame that is neither torch's nor shoal's. Needs the GIL.
// The string is never freed.
const std::string* call_site();
// A copy, never freed, of a site that `call_site` returned earlier. Needs the GIL.
const std::string* keep_site(std::string_view site);

}  // namespace shoal
