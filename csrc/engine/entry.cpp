#include "entry.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "../common/hash.h"
#include "method.h"

namespace shoal {
namespace {

using namespace nb::literals;

constexpr size_t kMaxRecipes = 1024;
constexpr int kMaxDepth = 2;  // of lists in lists

// Each item of a key begins with one of these, so that different calls have different keys.
enum Item : uint64_t { kTensor = 1ull << 60, kList = 2ull << 60, kInteger = 3ull << 60, kOverlap = 4ull << 60 };

bool is_true(PyObject* value) { return value != Py_False && PyObject_IsTrue(value); }

std::optional<int64_t> as_integer(PyObject* value) {
  if (!PyLong_CheckExact(value)) return {};
  int overflow;
  const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow ? std::nullopt : std::optional(number);
}

// Adds an argument to the call's key and tensors. False if it is not plain.
bool read_argument(const TensorLayout& layout, PyObject* value, bool with_shape, int depth, Call& call) {
  if (PyList_CheckExact(value)) {
    call.key.push_back(kList | static_cast<uint64_t>(PyList_GET_SIZE(value)));
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(value); ++i)
      if (depth == kMaxDepth || !read_argument(layout, PyList_GET_ITEM(value, i), with_shape, depth + 1, call))
        return false;
  } else if (const auto tensor = layout.read(value)) {
    const auto shape = with_shape ? tensor->shape : tensor->shape.first(0);
    call.key.push_back(kTensor | shape.size() << 16 | tensor->dtype);
    for (int64_t length : shape) call.key.push_back(static_cast<uint64_t>(length));
    call.tensors.push_back(nb::borrow(value));
    call.extents.push_back({tensor->data, tensor->bytes});
  } else if (const auto number = as_integer(value)) {
    call.key.push_back(kInteger);
    call.key.push_back(static_cast<uint64_t>(*number));
  } else {
    return false;
  }
  return true;
}

// Adds to the key where each tensor lies in another, since a call allows only some overlaps, such as an all_gather in
// place.
void read_overlaps(Call& call) {
  const auto& extents = call.extents;
  if (extents.size() < 2) return;
  call.by_address.resize(extents.size());
  std::iota(call.by_address.begin(), call.by_address.end(), 0);
  std::ranges::sort(call.by_address, {}, [&](uint32_t index) { return std::pair(extents[index].data, index); });
  auto end_of = [&](uint32_t index) { return extents[index].data + extents[index].bytes; };
  uint32_t reaches_furthest = call.by_address[0];
  for (uint32_t index : std::span(call.by_address).subspan(1)) {
    if (extents[index].data < end_of(reaches_furthest)) {
      const auto offset = static_cast<uint64_t>(extents[index].data - extents[reaches_furthest].data);
      call.key.insert(call.key.end(), {kOverlap | index, reaches_furthest, offset});
    }
    if (end_of(index) > end_of(reaches_furthest)) reaches_furthest = index;
  }
}

[[noreturn]] void raise_outcome(const Entry& entry, int outcome) {
  const nb::object error = entry.owner.attr("error")(outcome);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// One of the calls of a ProcessGroup or a Backend.
class CallMethod final : public Method {
 public:
  CallMethod(nb::object form, size_t data_count, std::optional<OptionsLayout> options)
      : form_(std::move(form)), data_count_(data_count), options_(std::move(options)) {}

  nb::object call(PyObject* self, Arguments arguments) const override {
    Options options;
    int64_t tag = 0;
    if (!read_last(arguments, options, tag) || options.timeout_ms > 0) return {};
    nb::object held = nb::steal(PyObject_GetAttr(self, entry_name_));
    if (!held) throw nb::python_error();
    if (held.type().ptr() != entry_type_) return {};
    Entry& entry = *nb::inst_ptr<Entry>(held);
    nb::object work;
    for (bool has_learnt = false;; has_learnt = true) {  // while it learns, other threads may change anything
      if (entry.for_all.any() || (options.is_async && entry.for_async.any())) return {};
      work = new_work();
      Call& call = call_of(work);
      call.key.push_back(reinterpret_cast<uintptr_t>(this) ^ uint64_t{options.op} << 56);
      call.key.push_back(static_cast<uint64_t>(options.root_rank));
      call.key.push_back(static_cast<uint64_t>(options.root_tensor));
      for (PyObject* value : arguments.positional.first(data_count_))
        if (!read_argument(entry.tensors, value, options_.has_value(), 0, call)) return {};
      read_overlaps(call);
      const uint64_t hash = std::accumulate(call.key.begin(), call.key.end(), uint64_t{0}, mix);
      if (const auto known = entry.known.find(hash); known != entry.known.end() && known->second.key == call.key) {
        if (known->second.recipe.is_none()) return {};
        call.recipe = known->second.recipe;
        break;
      }
      if (has_learnt) return {};
      nb::object recipe = learn(entry, arguments, call);
      if (entry.known.size() >= kMaxRecipes) entry.known.clear();
      entry.known[hash] = {call.key, std::move(recipe)};
    }
    call_of(work).entry = std::move(held);
    run(entry, work, options.is_async, tag);
    return work;
  }

 private:
  // Reads what follows the data: the options, or a transfer's tag.
  bool read_last(Arguments arguments, Options& options, int64_t& tag) const {
    size_t count = arguments.positional.size();
    if (arguments.names) {
      if (!options_ || PyTuple_GET_SIZE(arguments.names) != 1 || count != data_count_) return false;
      if (PyTuple_GET_ITEM(arguments.names, 0) != opts_name_) return false;
      ++count;
    }
    if (count != data_count_ + 1) return count == data_count_;
    PyObject* last = arguments.positional.data()[data_count_];
    if (options_) return options_->read(last, options);
    const auto number = as_integer(last);
    tag = number.value_or(0);
    return number.has_value();
  }

  nb::object learn(const Entry& entry, Arguments arguments, const Call& call) const {
    nb::list values, tensors;
    for (PyObject* value : std::span(arguments.positional.data(), arguments.positional.size() + !!arguments.names))
      values.append(nb::handle(value));
    for (const nb::object& tensor : call.tensors) tensors.append(tensor);
    nb::object recipe = entry.owner.attr("learn")(form_, values, tensors);
    if (!recipe.is_none() && !nb::isinstance<Recipe>(recipe)) throw std::invalid_argument("expected a recipe");
    return recipe;
  }

  static void run(Entry& entry, nb::handle work, bool is_async, int64_t tag) {
    Call& call = call_of(work);
    int outcome = Op::kOutOfMemory;
    try {
      if (!has_memory_for([&] { outcome = start_ops(entry, work, is_async, tag); }))
        entry.engine.fail_channel(entry.channel, Op::kOutOfMemory);
    } catch (const nb::python_error& error) {
      entry.owner.attr("on_interruption")(error.value());
      throw;
    }
    if (outcome == Op::kSucceeded) return call.release_inputs();
    if (outcome == Op::kPending) return;
    if (!call.op || !call.op->id || call.op->outcome.load(std::memory_order_relaxed) != outcome)
      raise_outcome(entry, outcome);
    work.attr("settle")();  // an op that has started fails in `wait`
  }

  // Returns the last op's outcome, or the first error.
  static int start_ops(Entry& entry, nb::handle work, bool is_async, int64_t tag) {
    Call& call = call_of(work);
    const Recipe& recipe = *nb::inst_ptr<Recipe>(call.recipe);
    if (recipe.type != Op::kCollective) {
      const auto [data, bytes] = call.extents[0];
      call.op = make_transfer(recipe.type, entry.channel, recipe.rank, tag, recipe.dtype, data, bytes);
      start_op(entry.engine, call.op, Op::kLazily);
    }
    for (const auto& [plan, buffers] : recipe.collectives) {
      OpPtr op = make_collective(entry.channel, plan, find_caller());
      for (const auto& [tensor, offset] : buffers) op->run->buffers.push_back(call.extents[tensor].data + offset);
      if (is_async) {
        start_op(entry.engine, call.op = std::move(op), Op::kLazily);
      } else if (const int outcome = run_op(entry.engine, op)) {
        return outcome;
      }
    }
    const int outcome = call.op ? call.op->outcome.load(std::memory_order_acquire) : Op::kSucceeded;
    if (outcome == Op::kPending) {
      call.id = nb::int_(call.op->id);
      if (!call.id || PyDict_SetItem(entry.unsettled.ptr(), call.id.ptr(), work.ptr())) throw nb::python_error();
    }
    return outcome;
  }

  nb::object form_;
  size_t data_count_;
  std::optional<OptionsLayout> options_;  // none for a send or recv
  PyObject* entry_name_ = PyUnicode_InternFromString("entry");
  PyObject* opts_name_ = PyUnicode_InternFromString("opts");
  PyObject* entry_type_ = nb::type<Entry>().ptr();
};

using Buffers = std::vector<std::pair<uint32_t, uint64_t>>;

void make_recipe(Recipe* self, const std::vector<std::pair<const PlanHandle*, Buffers>>& collectives,
                 std::vector<uint32_t> outputs) {
  Recipe recipe{.collectives = {}, .outputs = std::move(outputs)};
  for (const auto& [plan, buffers] : collectives) {
    if (buffers.size() < plan->plan->buffers) throw std::invalid_argument("the plan needs more buffers");
    auto& added = recipe.collectives.emplace_back(Recipe::Collective{plan->plan, {}});
    for (const auto& [tensor, offset] : buffers) added.buffers.push_back({tensor, offset});
  }
  new (self) Recipe(std::move(recipe));
}

void make_entry(Entry* self, nb::object handle, uint64_t channel, nb::dict unsettled, nb::object owner,
                const TensorLayout& tensors, const Entry::Obstacles& for_all, const Entry::Obstacles& for_async) {
  Engine& engine = nb::cast<EngineHandle&>(handle).engine;
  new (self) Entry{handle, engine, channel, unsettled, owner, tensors, for_all, for_async};
}

}  // namespace

bool Entry::Obstacles::any() const {
  for (const nb::object& container : containers)
    if (PyObject_Length(container.ptr())) return true;
  for (const auto& [variables, name] : switches)
    if (PyObject* value = PyDict_GetItemWithError(variables.ptr(), name.ptr()); !value || is_true(value)) return true;
  for (const nb::callable& test : tests) {
    const nb::object result = nb::steal(PyObject_CallNoArgs(test.ptr()));
    if (!result) throw nb::python_error();
    if (is_true(result.ptr())) return true;
  }
  return false;
}

void bind_entry(nb::module_& m) {
  nb::class_<TensorLayout>(m, "TensorLayout")
      .def(
          "__init__",
          [](TensorLayout* self, nb::capsule api, std::array<nb::object, 2> types, std::array<uint64_t, 2> plain_keys,
             int impl, int keys, int dtype, int storage, int storage_data, int storage_bytes) {
            const auto* functions = static_cast<const ExchangeApi*>(api.data());
            if (functions->major != 1 || !functions->describe) throw std::invalid_argument("not DLPack 1");
            new (self)
                TensorLayout{functions, types, plain_keys, impl, keys, dtype, storage, storage_data, storage_bytes};
          },
          "api"_a, "types"_a, "plain_keys"_a, "impl"_a, "keys"_a, "dtype"_a, "storage"_a, "storage_data"_a,
          "storage_bytes"_a);
  nb::class_<OptionsLayout>(m, "OptionsLayout")
      .def(nb::init<nb::object, int, int, int, int, int, int>(), "type"_a, "value"_a, "reduceOp"_a = -1,
           "rootRank"_a = -1, "rootTensor"_a = -1, "timeout"_a = -1, "asyncOp"_a = -1);
  nb::class_<Entry::Obstacles>(m, "Obstacles")
      .def(nb::init<std::vector<nb::object>, std::vector<std::pair<nb::dict, nb::str>>, std::vector<nb::callable>>(),
           "containers"_a, "switches"_a, "tests"_a);
  nb::class_<Recipe>(m, "Recipe")
      .def("__init__", make_recipe)
      .def_static("of_transfer", [](bool is_send, int rank, const Dtype& dtype) {
        return Recipe{{}, is_send ? Op::kSend : Op::kRecv, dtype, rank, {0}};
      });
  nb::class_<Entry>(m, "Entry").def("__init__", make_entry, "engine"_a, "channel"_a, "unsettled"_a, "owner"_a,
                                    "tensors"_a, "for_all"_a, "for_async"_a);
  m.def(
      "call_method",
      [](nb::object form, size_t data_count, std::optional<OptionsLayout> options, nb::callable general) {
        return bind_method(new CallMethod(form, data_count, options), general);
      },
      "form"_a, "data_count"_a, "options"_a.none(), "general"_a);
  bind_work(m);
}

}  // namespace shoal
