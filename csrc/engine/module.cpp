// The Python module shoal._core.engine. Its interface is documented in engine.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/list.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <system_error>

#include "entry.h"

namespace shoal {
namespace {

using namespace nb::literals;

constexpr std::array kOpTypes{"collective", "send", "recv"};

// The Python handle that stands for any op that there was no memory to make. Never freed.
nb::handle op_without_memory;

// Starts the op that `make` returns. Its handle is made first: the op must not run if the caller cannot hold it.
template <typename Make>
nb::object start(EngineHandle& self, uint64_t channel, Make make) {
  OpPtr op;
  nb::object handle;
  if (!has_memory_for([&] { handle = nb::cast(OpHandle{op = make()}); })) {
    self.engine.fail_channel(channel, Op::kOutOfMemory);
    return nb::borrow(op_without_memory);
  }
  start_op(self.engine, op, Op::kAtOnce);
  return handle;
}

OpPtr collective_at(uint64_t channel, const PlanHandle& plan, nb::tuple addresses, const CallerHandle* from) {
  OpPtr op = make_collective(channel, plan.plan, from ? from->caller : find_caller());
  for (nb::handle address : addresses)
    op->run->buffers.push_back(reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(address)));
  if (addresses.size() < plan.plan->buffers) throw std::invalid_argument("the plan needs more buffers");
  return op;
}

nb::object start_collective(EngineHandle& self, uint64_t channel, const PlanHandle& plan, nb::tuple addresses,
                            const CallerHandle* from) {
  return start(self, channel, [&] { return collective_at(channel, plan, addresses, from); });
}

int run(EngineHandle& self, uint64_t channel, const PlanHandle& plan, nb::tuple addresses) {
  OpPtr op;
  if (!has_memory_for([&] { op = collective_at(channel, plan, addresses, nullptr); })) {
    self.engine.fail_channel(channel, Op::kOutOfMemory);
    return Op::kOutOfMemory;
  }
  return run_op(self.engine, op);
}

template <Op::Type type>
nb::object transfer(EngineHandle& self, uint64_t channel, int rank, int64_t tag, const Dtype& dtype, uintptr_t address,
                    uint64_t bytes) {
  auto* const data = reinterpret_cast<std::byte*>(address);
  return start(self, channel, [&] { return make_transfer(type, channel, rank, tag, dtype, data, bytes); });
}

uint64_t send_message(EngineHandle& self, int peer, uint64_t port, nb::bytes head, nb::sequence parts) {
  struct Views : std::deque<Py_buffer> {
    ~Views() {
      for (Py_buffer& view : *this) PyBuffer_Release(&view);
    }
  } views;
  std::vector<Bytes> spans{Bytes(static_cast<const std::byte*>(head.data()), head.size())};
  for (nb::handle part : parts) {
    if (nb::isinstance<nb::tuple>(part)) {
      const auto [address, bytes] = nb::cast<std::pair<uintptr_t, size_t>>(part);
      spans.emplace_back(reinterpret_cast<const std::byte*>(address), bytes);
      continue;
    }
    Py_buffer& view = views.emplace_back();  // releasing an empty view does nothing
    if (PyObject_GetBuffer(part.ptr(), &view, PyBUF_ANY_CONTIGUOUS)) throw nb::python_error();
    spans.emplace_back(static_cast<const std::byte*>(view.buf), static_cast<size_t>(view.len));
  }
  size_t bytes = 0;
  for (Bytes span : spans) bytes += span.size();
  std::optional<WithoutGil> released;  // for a small message, getting the GIL back may cost more than the send
  if (bytes > 16 << 10) released.emplace();
  return self.engine.send_message(peer, port, std::move(spans));
}

// (peer, head, parts). Null if there was no memory for that, in which case the peer's link has been closed.
nb::object to_python(Engine& engine, Message& message) {
  nb::object result;
  const bool converted = has_memory_for([&] {
    nb::list parts;
    for (size_t i = 1; i < message.parts.size(); ++i) parts.append(nb::cast(std::move(message.parts[i])));
    result = nb::make_tuple(message.from, nb::bytes(message.parts[0].data(), message.parts[0].size()), parts);
  });
  if (!converted) engine.lose_message(message.from);
  return result;
}

nb::object receive_message(EngineHandle& self, uint64_t port, double timeout_s) {
  while (true) {
    std::optional<Message> message = self.engine.take_message(port);
    if (!message) {
      wait_interruptibly(timeout_s, [&](Clock::time_point deadline) {
        bool closed = false;
        message = self.engine.receive_message(port, deadline, closed);
        return message || closed;
      });
    }
    if (!message) return nb::none();
    if (nb::object result = to_python(self.engine, *message); result.is_valid()) return result;
  }
}

using PlaceTuple = std::tuple<int, uint32_t, uint64_t>;
using StepTuple = std::tuple<PlaceTuple, std::vector<PlaceTuple>, uint64_t, uint32_t, int>;
using StageTuples = std::vector<std::vector<StepTuple>>;

std::vector<Stage> to_stages(const StageTuples& tuples) {
  auto to_place = [](const PlaceTuple& place) {
    return Place{static_cast<Place::Where>(std::get<0>(place)), std::get<1>(place), std::get<2>(place)};
  };
  std::vector<Stage> stages;
  for (const auto& steps : tuples) {
    Stage& stage = stages.emplace_back();
    for (const auto& [target, sources, bytes, width, divisor] : steps) {
      Step& step = stage.emplace_back(Step{to_place(target), {}, bytes, width, divisor});
      std::ranges::transform(sources, std::back_inserter(step.sources), to_place);
    }
  }
  return stages;
}

void make_plan(PlanHandle* self, std::string description, uint64_t signature, const StageTuples& opening,
               const StageTuples& body, uint64_t stride, uint32_t lanes, bool paced, uint64_t held_bytes,
               std::optional<std::tuple<std::string, std::string, std::string>> kernel, std::string kind,
               uint64_t bytes) {
  Plan plan{std::make_shared<const std::string>(std::move(description)), signature, to_stages(opening), to_stages(body),
            kernel ? std::apply(find_kernel, *kernel) : nullptr, stride, lanes, paced, held_bytes,
            std::move(kind), bytes};
  plan.complete();
  new (self) PlanHandle{std::make_shared<const Plan>(std::move(plan))};
}

int get_block_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Block& block = *nb::inst_ptr<Block>(self);
  return PyBuffer_FillInfo(view, self, block.data(), static_cast<Py_ssize_t>(block.size()), 0, flags);
}

// A method of Engine, as a function of its handle.
template <typename Result, typename... Args>
auto forward(Result (Engine::*method)(Args...)) {
  return [method](EngineHandle& self, Args... args) { return (self.engine.*method)(std::move(args)...); };
}

void bind_engine(nb::module_& m) {
  nb::class_<EngineHandle>(m, "Engine")
      .def(nb::init<>())
      .def("close", forward(&Engine::close), nb::call_guard<WithoutGil>())
      .def_prop_ro("presence_fd", [](EngineHandle& self) { return self.engine.presence_fd(); })
      .def_prop_ro("doorbell_fd", [](EngineHandle& self) { return self.engine.doorbell_fd(); })
      .def_prop_ro("events_fd", [](EngineHandle& self) { return self.engine.events_fd(); })
      .def("set_crowded", forward(&Engine::set_crowded))
      .def("add_peer", forward(&Engine::add_peer))
      .def("attach_tcp",
           [](EngineHandle& self, int peer, int socket) { self.engine.attach(peer, make_tcp_link(socket)); })
      .def("attach_shared",
           [](EngineHandle& self, int peer, int socket, int memory, bool dialed, int presence, int doorbell) {
             self.engine.attach(peer, make_shared_link(socket, memory, dialed, presence, doorbell));
           })
      .def("disconnect", forward(&Engine::disconnect))
      .def("delivered", forward(&Engine::delivered))
      .def("take_events", forward(&Engine::take_events))
      .def("open_channel", forward(&Engine::open_channel), "channel"_a, "peers"_a, "checks_lines"_a = false)
      .def("close_channel", forward(&Engine::close_channel))
      .def("fail_channel", forward(&Engine::fail_channel), "channel"_a, "error"_a, "keep_sends"_a = false)
      .def("fail_op", forward(&Engine::fail_op))
      .def("run", run)
      .def("start", start_collective, "channel"_a, "plan"_a, "addresses"_a, "caller"_a = nb::none())
      .def("send", transfer<Op::kSend>)
      .def("recv", transfer<Op::kRecv>)
      .def("wait", [](EngineHandle& self, const OpHandle& op,
                      double timeout_s) { return wait_for_op(self.engine, *op.op, timeout_s); })
      .def("announce",
           [](EngineHandle& self, const OpHandle& op) {
             with_lock(self.engine, [&](Engine::Lock& held) { self.engine.announce(held, *op.op); });
           })
      .def("poll",
           [](EngineHandle& self) { with_lock(self.engine, [&](Engine::Lock& held) { self.engine.poll(held); }); })
      .def("take_finished", forward(&Engine::take_finished), nb::call_guard<WithoutGil>())
      .def("interrupt_take_finished", forward(&Engine::interrupt_take_finished))
      .def("send_message", send_message, "peer"_a, "port"_a, "head"_a, "parts"_a = nb::tuple())
      .def("receive_message", receive_message, "port"_a, "timeout_s"_a)
      .def("close_port", forward(&Engine::close_port))
      .def("queued_bytes", forward(&Engine::queued_bytes))
      .def("pending", forward(&Engine::pending), "channel"_a = nb::none())
      .def("history", forward(&Engine::history), "limit"_a, "channel"_a = nb::none())
      .def("parted", forward(&Engine::parted))
      .def("counts", forward(&Engine::counts))
      .def("silences", forward(&Engine::silences))
      .def("totals", forward(&Engine::totals))
      .def("threads", forward(&Engine::threads))
      .def("ops_started", forward(&Engine::ops_started));
}

void bind_values(nb::module_& m) {
  static PyType_Slot block_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_block_buffer)}, {0, nullptr}};
  nb::class_<Block>(m, "Block", nb::type_slots(block_slots)).def("__len__", &Block::size);

  nb::class_<PlanHandle>(m, "Plan").def("__init__", make_plan, "description"_a, "signature"_a, "opening"_a, "body"_a,
                                        "stride"_a, "lanes"_a, "paced"_a, "held_bytes"_a, "kernel"_a.none(),
                                        "kind"_a = "", "nbytes"_a = 0);
  nb::class_<Dtype>(m, "Dtype").def("__init__", [](Dtype* self, std::string name, uint32_t code) {
    new (self) Dtype{std::make_shared<const std::string>(std::move(name)), code};
  });
  nb::class_<CallerHandle>(m, "Caller").def("__init__", [](CallerHandle* self) {
    new (self) CallerHandle{find_caller()};
  });
  nb::class_<OpHandle>(m, "Op")
      .def_prop_ro("id", [](const OpHandle& self) { return self.op->id; })
      .def_prop_ro("outcome", [](const OpHandle& self) { return self.op->outcome.load(std::memory_order_acquire); })
      .def_prop_ro("type", [](const OpHandle& self) { return kOpTypes[self.op->type]; })
      .def_prop_ro("rank", [](const OpHandle& self) { return self.op->rank; });

  nb::class_<Event>(m, "Event")
      .def_prop_ro("type",
                   [](const Event& self) {
                     return std::array{"control", "ended", "mismatch", "attention"}[self.type];
                   })
      .def_ro("peer", &Event::peer)
      .def_ro("op", &Event::op)
      .def_ro("number", &Event::number)
      .def_prop_ro("text", [](const Event& self) { return nb::bytes(self.text.data(), self.text.size()); });
  nb::class_<LineTotals>(m, "LineTotals")
      .def_ro("site", &LineTotals::site)
      .def_ro("kind", &LineTotals::kind)
      .def_ro("calls", &LineTotals::calls)
      .def_ro("bytes", &LineTotals::bytes)
      .def_ro("waiting_ns", &LineTotals::waiting_ns)
      .def_ro("transfer_ns", &LineTotals::transfer_ns);
  nb::class_<Record>(m, "Record")
      .def_prop_ro("type", [](const Record& self) { return kOpTypes[self.type]; })
      .def_ro("id", &Record::id)
      .def_ro("channel", &Record::channel)
      .def_ro("number", &Record::number)
      .def_ro("description", &Record::description)
      .def_prop_ro("site", [](const Record& self) { return self.caller.site; })
      .def_prop_ro("thread", [](const Record& self) { return self.caller.thread; })
      .def_ro("rank", &Record::rank)
      .def_ro("tag", &Record::tag)
      .def_ro("bytes", &Record::bytes)
      .def_ro("start_ns", &Record::start_ns)
      .def_ro("end_ns", &Record::end_ns)
      .def_ro("outcome", &Record::outcome)
      .def_ro("idle_s", &Record::idle_s)
      .def_ro("waiters", &Record::waiters)
      .def_ro("may_finish", &Record::may_finish);
}

}  // namespace
}  // namespace shoal

NB_MODULE(engine, m) {
  using namespace shoal;
  nb::set_leak_warnings(false);  // a forked child keeps its parent's objects on purpose
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
  bind_values(m);
  bind_engine(m);
  bind_entry(m);
  const auto failed = std::make_shared<Op>();
  failed->outcome = Op::kOutOfMemory;
  op_without_memory = nb::cast(OpHandle{failed}).release();
  m.def("link_bytes", link_bytes);
  m.def("make_link_memory", [](size_t ranks) { return make_shared_memory(link_bytes(ranks)); }, "ranks_on_host"_a = 2);
  m.attr("BOARD_BYTES") = sizeof(Presence::board);
  m.def("last_words", [](nb::bytes message) {
    const std::string words = last_words({message.c_str(), message.size()});
    return nb::bytes(words.data(), words.size());
  });
  m.attr("SHARED_CHUNK_BYTES") = kSharedPayloadBytes;
  m.def("set_site_rules", set_site_rules);
  m.def("call_site", [] { return find_caller()->site; });
  m.def("vector_paths", vector_paths);
  m.def("vector_path", [] { return vector_paths().front(); });
  m.attr("MAX_MESSAGE_BYTES") = kMaxMessageBytes;
  m.attr("ANY_RANK") = Op::kAnyRank;
  m.attr("PENDING") = Op::kPending;
  m.attr("INTERRUPTED") = Op::kInterrupted;
  m.attr("OUT_OF_MEMORY") = Op::kOutOfMemory;
  m.attr("CLOSED") = Op::kClosed;
}
