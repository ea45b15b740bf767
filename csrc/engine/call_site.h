#pragma once

#include <nanobind/nanobind.h>

#include "state.h"

namespace shoal {

// These need the GIL. The two functions are `is_users` and `of_caller` of shoal/_site.py.
void set_site_rules(nanobind::callable is_users, nanobind::callable of_caller);
// Python is asked once for each thread and stack. A stack counts up to its innermost frame of the user's.
CallerPtr find_caller();

}  // namespace shoal
