// `attention`, `plan` and `Plan`.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <memory>
#include <new>
#include <utility>

#include "bindings.hpp"
#include "in_flight.hpp"
#include "loans.hpp"
#include "options.hpp"
#include "regard/attention.hpp"
#include "workspace.hpp"

namespace regard::python {
namespace {

/// The arrays of one layer. `out` and `lse` are absent until they are given or allocated.
struct Layer {
  Layer(nb::handle q, nb::handle k, nb::handle v)
      : call("q", q), k(call.array("k", k)), v(call.array("v", v)) {}

  Tensors tensors() const { return {call.first().view, k.view, v.view, out.view, lse.view}; }

  Lender lend(const std::vector<Array>& options) const {
    return {{&call.first(), &k, &v, &out, &lse}, options};
  }

  void take_out(nb::handle given) {
    if (given.is_none()) return;
    out = call.array("out", given, Access::write);
    out_is_callers = true;
  }

  /// Shapes follow the arrays as they are; the core then checks those.
  void allocate_results(bool return_lse) {
    TensorView shape = call.first().view;
    if (shape.rank > 0 && v.view.rank > 0) {
      shape.shape[shape.rank - 1] = v.view.shape[v.view.rank - 1];
    }
    if (!out.view) out = call.allocate("out", shape);
    shape.rank = std::max(shape.rank - 1, 0);
    if (return_lse && !lse.view) lse = call.allocate("lse", shape, true);
  }

  Call call;
  Array k;
  Array v;
  Array out;
  Array lse;
  bool out_is_callers = false;
};

/// A caller's `out` takes part in planning, since its layout may rule a backend out.
ParsedOptions prepare(Layer& layer, const nb::dict& options, Access access) {
  ParsedOptions parsed = parse_options(layer.call, options, access);
  layer.take_out(parsed.out);
  if (layer.out_is_callers) layer.allocate_results(parsed.options.return_lse);
  return parsed;
}

nb::object run(const Plan& plan, Layer& layer, const std::vector<Array>& option_arrays,
               nb::handle given_workspace) {
  const bool return_lse = plan.request().config.return_lse;
  layer.allocate_results(return_lse);
  const Workspace workspace(layer.call, given_workspace, plan.workspace_bytes());
  if (!given_workspace.is_none()) {
    workspace.check_apart_from(layer.call.first());
    for (const Array* array : {&layer.k, &layer.v, &layer.out}) workspace.check_apart_from(*array);
    for (const Array& array : option_arrays) workspace.check_apart_from(array);
  }
  {
    const Lender lender = layer.lend(option_arrays);
    const nb::gil_scoped_release unlocked;
    plan.run(layer.tensors(), workspace.execution());
  }
  layer.call.launched(layer.out.view);
  if (layer.out_is_callers) layer.call.overwrote(layer.out);
  nb::object out = layer.out_is_callers ? layer.out.object : layer.call.deliver(layer.out);
  return return_lse ? nb::make_tuple(out, layer.call.deliver(layer.lse)) : out;
}

nb::object attention(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) {
  Layer layer(q, k, v);
  const ParsedOptions parsed = prepare(layer, options, Access::read);
  const Lender lender = layer.lend(parsed.arrays);
  // Not `regard::plan`, which would check the indices that the run is about to check.
  const Request request = make_request(layer.tensors(), parsed.options);
  const std::unique_ptr<Plan> plan = Registry::global().plan(
      request, platform(request.tensors.q.device), {.backend = parsed.options.backend});
  return run(*plan, layer, parsed.arrays, nb::none());
}

/// A plan, and the arrays that it uses at every run. Nothing in it changes after planning.
struct Planned {
  std::unique_ptr<Plan> plan;
  std::vector<Array> arrays;
  nb::object out;
};

/// What Python holds. The caller cannot tell an allocator about memory that only the plan keeps, so
/// runs on any queue but the one where it was planned keep that memory until they are over.
class BoundPlan {
 public:
  BoundPlan(std::shared_ptr<Planned> planned, const Call& call)
      : planned_(std::move(planned)), home_(queue_of(call)) {}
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
    if (!call.is_asynchronous()) return;
    if (const gpu::Queue queue = queue_of(call); queue != home_) elsewhere_.add(queue);
  }

 private:
  static gpu::Queue queue_of(const Call& call) {
    if constexpr (kWithCuda) {
      const Device device = call.first().view.device;
      if (device.type == DeviceType::cuda) return gpu::Queue::of(device.index, call.stream());
    }
    return {};
  }

  std::shared_ptr<Planned> planned_;
  gpu::Queue home_;
  InFlight elsewhere_;
};

std::unique_ptr<BoundPlan> make_plan(nb::handle q, nb::handle k, nb::handle v,
                                     const nb::dict& options) {
  Layer layer(q, k, v);
  ParsedOptions parsed = prepare(layer, options, Access::hold);
  const auto planned = std::make_shared<Planned>(nullptr, std::move(parsed.arrays), parsed.out);
  {
    const Lender lender = layer.lend(planned->arrays);
    const nb::gil_scoped_release unlocked;
    planned->plan = regard::plan(layer.tensors(), parsed.options, layer.call.stream());
  }
  auto bound = std::make_unique<BoundPlan>(planned, layer.call);
  // A DLPack array was made ready for this stream alone, but runs may go on any.
  const auto leased = std::ranges::find_if(planned->arrays, [](const Array& array) {
    return array.lease.is_valid() && array.view.elements() != 0;
  });
  if (leased != planned->arrays.end() && !bound->was_planned_in_capture())
    layer.call.wait(leased->view);
  return bound;
}

nb::object run_bound(BoundPlan& bound, Layer& layer, nb::handle out, nb::handle workspace) {
  layer.take_out(out.is_none() ? nb::handle(bound->out) : out);
  for (const Array& array : bound->arrays) {
    check_unmoved(array);
    layer.call.depend_on(array);
  }
  nb::object result = run(*bound->plan, layer, bound->arrays, workspace);
  bound.ran(layer.call);
  return result;
}

nb::object call_plan(BoundPlan& bound, nb::handle q, nb::handle k, nb::handle v, nb::handle out,
                     nb::handle workspace) {
  Layer layer(q, k, v);
  return run_bound(bound, layer, out, workspace);
}

bool same_layout(const TensorView& a, const TensorView& b) {
  return a.rank == b.rank && a.dtype == b.dtype && a.device == b.device && a.shape == b.shape &&
         a.strides == b.strides;
}

/// Transposing three tensors in PyTorch would cost more than all the rest of a call.
nb::object run_head_major(BoundPlan& bound, nb::handle q, nb::handle k, nb::handle v) {
  Layer layer(q, k, v);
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
           arg("out") = nb::none(), arg("workspace") = nb::none(),
           "Run on arrays of the planned shapes and dtypes.")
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
