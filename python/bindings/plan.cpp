// `attention`, `plan` and `Plan`.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <memory>
#include <new>
#include <utility>

#include "bindings.hpp"
#include "core/text.hpp"
#include "gil.hpp"
#include "in_flight.hpp"
#include "layer.hpp"
#include "regard/attention.hpp"
#include "torch_memory.hpp"

namespace regard::python {
namespace {

nb::object run_once(Layer& layer, const nb::dict& options) {
  const ParsedOptions parsed = layer.take_options(options, Access::read);
  const Lender lender = layer.lend(parsed.arrays);
  // Not `regard::plan`, which would check the indices that the run is about to check.
  const Request request = make_request(layer.tensors(), parsed.options);
  const std::unique_ptr<Plan> plan = Registry::global().plan(
      request, platform(request.tensors.q.device), {.backend = parsed.options.backend});
  return layer.run(*plan, parsed.arrays, nb::none());
}

nb::object attention(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) {
  Layer layer(q, k, v, stream_among(options));
  return run_once(layer, options);
}

nb::object step_once(nb::handle q, nb::handle k, nb::handle v, nb::handle new_k, nb::handle new_v,
                     nb::handle cos, nb::handle sin, nb::handle interleaved, nb::handle cached,
                     const nb::dict& options) {
  Layer layer(q, k, v, stream_among(options), Access::write);
  layer.take_step({new_k, new_v, cos, sin, Py_None, interleaved, Py_None, cached});
  return run_once(layer, options);
}

/// A plan, and the memory that it uses at every run.
struct Planned {
  std::unique_ptr<Plan> plan;
  std::vector<Array> arrays;
  nb::object out;
  nb::object stream;      // The argument, for the runs that give none.
  nb::object schedule{};  // A tensor, from the first `prepare` of a plan on PyTorch's GPU tensors.
};

/// What Python holds. The caller cannot tell an allocator about memory that only the plan keeps, so
/// runs on any queue but the one where it was planned keep that memory until they are over.
class BoundPlan {
 public:
  BoundPlan(std::shared_ptr<Planned> planned, const Call& call)
      : planned_(std::move(planned)),
        library_(call.first().library),
        home_(queue_of(call.stream())),
        homeless_(library_ != Library::torch) {}
  BoundPlan(const BoundPlan&) = delete;
  BoundPlan& operator=(const BoundPlan&) = delete;

  ~BoundPlan() {
    try {
      std::move(elsewhere_).release(std::move(planned_));
    } catch (const std::bad_alloc&) {
      return;
    }
  }

  const Planned* operator->() const { return planned_.get(); }

  bool was_planned_in_capture() const { return home_.capture.has_value(); }

  void ran(const Call& call) {
    if (call.is_asynchronous()) used_on(call.stream());
  }

  nb::handle stream_or_planned(nb::handle given) const {
    return given.is_none() ? nb::handle(planned_->stream) : given;
  }

  void prepare(nb::handle given) {
    for (const Array& array : planned_->arrays) check_unmoved(array);
    const bool on_gpu = device().type == DeviceType::cuda;
    const bool follows_torch = on_gpu && library_ == Library::torch;
    const nb::handle named = stream_or_planned(given);
    if (!named.is_none() && (follows_torch || !on_gpu))
      fail("stream was given, but the plan is for ", on_gpu ? "PyTorch tensors" : "no CUDA GPU");
    Stream stream = named.is_none() ? nullptr : to_stream(named);
    if (follows_torch) allocate_schedule(stream = current_stream(device()));
    {
      const Unlocked unlocked;
      planned_->plan->prepare(stream);
    }
    if (follows_torch || !named.is_none()) used_on(stream);
  }

  void follow(const BoundPlan& leader) {
    planned_->plan->follow(*leader->plan);
    if (!planned_->plan->prepared()) return;
    planned_->schedule = leader->schedule;
    homeless_ |= leader.homeless_ || leader.home_ != home_;
  }

 private:
  Device device() const { return planned_->plan->request().tensors.q.device; }

  gpu::Queue queue_of(Stream stream) const {
    if constexpr (kWithCuda) {
      if (device().type == DeviceType::cuda) return gpu::Queue::of(device().index, stream);
    }
    return {};
  }

  void used_on(Stream stream) {
    if (const gpu::Queue queue = queue_of(stream); queue != home_ || homeless_)
      elsewhere_.add(queue);
  }

  void allocate_schedule(Stream stream) {
    Plan& plan = *planned_->plan;
    const std::size_t bytes = plan.schedule_bytes();
    if (bytes == 0 || planned_->schedule.is_valid()) return;
    const Scratch memory = gpu_bytes(device(), bytes);
    if (planned_->schedule.is_valid()) return;  // Allocating let another thread in.
    plan.keep_schedule_in(memory.data, bytes);
    planned_->schedule = memory.owner;
    homeless_ = queue_of(stream) != home_;
  }

  std::shared_ptr<Planned> planned_;
  Library library_;
  gpu::Queue home_;
  bool homeless_;  // Some of its memory is not reused in the order of that queue.
  InFlight elsewhere_;
};

std::unique_ptr<BoundPlan> make_plan(nb::handle q, nb::handle k, nb::handle v,
                                     const nb::dict& options) {
  const nb::handle stream = stream_among(options);
  Layer layer(q, k, v, stream);
  ParsedOptions parsed = layer.take_options(options, Access::hold);
  const auto planned =
      std::make_shared<Planned>(nullptr, std::move(parsed.arrays), parsed.out, nb::borrow(stream));
  {
    const Lender lender = layer.lend(planned->arrays);
    const Unlocked unlocked;
    planned->plan = regard::plan(layer.tensors(), parsed.options, layer.call.stream());
  }
  auto bound = std::make_unique<BoundPlan>(planned, layer.call);
  // A DLPack array was made ready for this stream alone, but runs may go on any. A caller who names
  // streams orders them.
  const auto leased = std::ranges::find_if(planned->arrays, [](const Array& array) {
    return array.lease.is_valid() && array.view.elements() != 0;
  });
  if (leased != planned->arrays.end() && stream.is_none() && !bound->was_planned_in_capture())
    layer.call.wait(leased->view);
  return bound;
}

nb::object run_bound(BoundPlan& bound, Layer& layer, nb::handle out, nb::handle workspace) {
  layer.take_out(out.is_none() ? nb::handle(bound->out) : out);
  for (const Array& array : bound->arrays) {
    check_unmoved(array);
    layer.call.depend_on(array);
  }
  nb::object result = layer.run(*bound->plan, bound->arrays, workspace);
  bound.ran(layer.call);
  return result;
}

nb::object call_plan(BoundPlan& bound, nb::handle q, nb::handle k, nb::handle v, nb::handle out,
                     nb::handle workspace, nb::handle stream) {
  Layer layer(q, k, v, bound.stream_or_planned(stream));
  return run_bound(bound, layer, out, workspace);
}

nb::object step_plan(BoundPlan& bound, nb::handle q, nb::handle k, nb::handle v, nb::handle new_k,
                     nb::handle new_v, nb::handle cos, nb::handle sin, nb::handle positions,
                     nb::handle interleaved, nb::handle rotary_start, nb::handle out,
                     nb::handle workspace, nb::handle stream) {
  Layer layer(q, k, v, bound.stream_or_planned(stream), Access::write);
  layer.take_step({new_k, new_v, cos, sin, positions, interleaved, rotary_start, Py_None});
  return run_bound(bound, layer, out, workspace);
}

bool same_layout(const TensorView& a, const TensorView& b) {
  return a.rank == b.rank && a.dtype == b.dtype && a.device == b.device && a.shape == b.shape &&
         a.strides == b.strides;
}

/// Transposing three tensors in PyTorch would cost more than all the rest of a call.
nb::object run_head_major(BoundPlan& bound, nb::handle q, nb::handle k, nb::handle v) {
  Layer layer(q, k, v, Py_None);
  for (TensorView* view : {&layer.call.first().view, &layer.k.view, &layer.v.view}) {
    std::swap(view->shape[1], view->shape[2]);
    std::swap(view->strides[1], view->strides[2]);
  }
  const Tensors& planned = bound->plan->request().tensors;
  const bool fits = same_layout(layer.call.first().view, planned.q) &&
                    same_layout(layer.k.view, planned.k) && same_layout(layer.v.view, planned.v);
  return fits ? run_bound(bound, layer, nb::none(), nb::none()) : nb::none();
}

}  // namespace

void bind_plan(nb::module_& module) {
  using nb::arg;
  nb::class_<BoundPlan>(module, "Plan", nb::is_generic(), nb::is_weak_referenceable(),
                        "A backend and schedule for one batch, made by `regard.plan`.")
      .def("__call__", call_plan, arg("q").none(), arg("k").none(), arg("v").none(), nb::kw_only(),
           arg("out") = nb::none(), arg("workspace") = nb::none(), arg("stream") = nb::none(),
           "Run on arrays of the planned shapes and dtypes.")
      .def("step", step_plan, arg("q").none(), arg("k").none(), arg("v").none(),
           arg("new_k").none(), arg("new_v") = nb::none(), nb::kw_only(), arg("cos") = nb::none(),
           arg("sin") = nb::none(), arg("positions") = nb::none(),
           arg("interleaved").none() = false, arg("rotary_start").none() = 0,
           arg("out") = nb::none(), arg("workspace") = nb::none(), arg("stream") = nb::none(),
           "Turn q and new_k, store new_k and new_v in k and v, and run.")
      .def("prepare", &BoundPlan::prepare, nb::kw_only(), arg("stream") = nb::none(),
           "Make the schedule for the runs that follow. Repeat it when lengths or tables change.")
      .def("follow", &BoundPlan::follow, arg("leader"),
           "Run on the schedule of a prepared plan that differs only in scales, sinks or slopes.")
      .def_prop_ro(
          "backend", [](const BoundPlan& self) { return self->plan->selection().backend; },
          "The chosen backend's name.")
      .def_prop_ro(
          "selection", [](const BoundPlan& self) { return to_python(self->plan->selection()); },
          "The choice, and why each other backend was passed over.")
      .def_prop_ro(
          "config", [](const BoundPlan& self) { return self->plan->request().config; },
          "What selection looked at.")
      .def_prop_ro(
          "workspace_bytes", [](const BoundPlan& self) { return self->plan->workspace_bytes(); },
          "The scratch memory that a run needs.")
      .def_prop_ro(
          "description", [](const BoundPlan& self) { return self->plan->describe(); },
          "How the backend goes about it: its tiles, or its instruction set.")
      .def("__repr__", [](const BoundPlan& self) {
        const Selection& selection = self->plan->selection();
        return "<regard.Plan: " + selection.backend + " on " + selection.platform + ">";
      });

  module.def("attention", attention, arg("q").none(), arg("k").none(), arg("v").none(),
             arg("options"));
  module.def("step", step_once, arg("q"), arg("k"), arg("v"), arg("new_k"), arg("new_v"),
             arg("cos").none(), arg("sin").none(), arg("interleaved").none(), arg("cached"),
             arg("options"), "Plan and step once, with `seq_lens` set from `cached`.");
  module.def("option_kinds", option_kinds);
  module.def("run_head_major", run_head_major, arg("plan"), arg("q"), arg("k"), arg("v"),
             "Run a dense plan on [batch, heads, tokens, size]; None unless laid out as planned.");
  module.def(
      "plan",
      [](nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) {
        return make_plan(q, k, v, options).release();
      },
      arg("q").none(), arg("k").none(), arg("v").none(), arg("options"),
      nb::rv_policy::take_ownership);
}

}  // namespace regard::python
