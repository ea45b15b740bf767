// Turns an exit status of 0 into 1. Python's own exit hooks can neither see the status nor change it.

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

// Guarded by the GIL, and read at exit when Python has no threads left. Never destroyed.
std::string& failure = *new std::string;

void fail_instead_of_succeeding(int status, void*) {
  if ((status & 0xFF) != 0 || failure.empty()) return;
  std::fputs(failure.c_str(), stderr);
  std::fflush(nullptr);
  _exit(1);
}

}  // namespace

NB_MODULE(exit_status, module) {
  on_exit(fail_instead_of_succeeding, nullptr);
  module.def("set_failure", [](nanobind::bytes message) { failure.assign(message.c_str(), message.size()); });
}
