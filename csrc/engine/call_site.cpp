#include "call_site.h"

#include <nanobind/nanobind.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace nb = nanobind;

namespace shoal {
namespace {

constexpr size_t kMaxCodes = 16384;
constexpr std::string_view kLibraries[] = {"torch", "shoal", "contextlib", "functools", "typing_extensions"};

struct Code {
  nb::object code;  // so that its address is not reused
  bool library;
  std::unordered_map<int, const std::string*> sites;  // by instruction
};

// The GIL guards these. They are never destroyed, as that would come after Python has ended.
auto& codes = *new std::unordered_map<PyObject*, Code>;
auto& sites = *new std::unordered_set<std::string>;

bool is_library(PyFrameObject* frame) {
  const nb::object globals = nb::steal(PyFrame_GetGlobals(frame));
  PyObject* name = PyDict_GetItemString(globals.ptr(), "__name__");
  const char* text = name && PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : nullptr;
  if (!text) PyErr_Clear();
  const std::string_view module = text ? text : "";
  return std::ranges::count(kLibraries, module.substr(0, module.find('.'))) > 0;
}

const std::string* describe(PyFrameObject* frame, nb::handle code) {
  const auto file = nb::cast<nb::bytes>(code.attr("co_filename").attr("encode")("utf-8", "replace"));
  return keep_site(std::string(file.c_str()) + ":" + std::to_string(PyFrame_GetLineNumber(frame)));
}

}  // namespace

const std::string* keep_site(std::string_view site) { return &*sites.insert(std::string(site)).first; }

const std::string* call_site() {
  static const auto* const kUnknown = new std::string("an unknown line");
  for (nb::object next = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())); next.is_valid();) {
    const nb::object held = std::move(next);
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    auto known = codes.find(code.ptr());
    if (known == codes.end()) {
      if (codes.size() >= kMaxCodes) std::exchange(codes, {});
      const bool library = is_library(frame);
      known = codes.try_emplace(code.ptr(), Code{code, library, {}}).first;
    }
    if (known->second.library) {
      next = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
      continue;
    }
    const int instruction = PyFrame_GetLasti(frame);
    if (auto site = known->second.sites.find(instruction); site != known->second.sites.end()) return site->second;
    const std::string* site = describe(frame, code);  // may run Python, and so change `codes`
    if (known = codes.find(code.ptr()); known != codes.end()) known->second.sites[instruction] = site;
    return site;
  }
  if (PyErr_Occurred()) throw nb::python_error();  // no memory for a frame object
  return kUnknown;
}

}  // namespace shoal
