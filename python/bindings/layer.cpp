#include "layer.hpp"

#include <algorithm>
#include <string_view>

#include "gil.hpp"
#include "values.hpp"
#include "workspace.hpp"

namespace regard::python {

ParsedOptions Layer::take_options(const nb::dict& options, Access access) {
  ParsedOptions parsed = parse_options(call, options, access);
  take_out(parsed.out);
  if (out_is_callers) allocate_results(parsed.options.return_lse);
  return parsed;
}

void Layer::take_out(nb::handle given) {
  if (given.is_none()) return;
  out = call.array("out", given, Access::write);
  out_is_callers = true;
}

void Layer::take_step(const StepArguments& given) {
  const auto reals = [&](std::string_view name, nb::handle array) {
    return array.is_none() ? TensorView{} : step_arrays.emplace_back(call.array(name, array)).view;
  };
  const auto indices = [&](std::string_view name, nb::handle array) {
    if (array.is_none()) return TensorView{};
    return step_arrays
        .emplace_back(call.array_or_list(name, array, Elements::indices, Access::read))
        .view;
  };
  if (!given.cos.is_none()) turned = call.allocate("q_out", call.first().view);
  step = {.k = reals("new_k", given.new_k),
          .v = reals("new_v", given.new_v),
          .cos = reals("cos", given.cos),
          .sin = reals("sin", given.sin),
          .q_out = turned.view,
          .positions = indices("positions", given.positions),
          .interleaved = to_flag("interleaved", given.interleaved),
          .rotary_start =
              given.rotary_start.is_none() ? 0 : to_integer("rotary_start", given.rotary_start),
          .cached = indices("cached", given.cached)};
}

nb::object Layer::run(const Plan& plan, const std::vector<Array>& options,
                      nb::handle given_workspace) {
  const bool return_lse = plan.request().config.return_lse;
  allocate_results(return_lse);
  const Workspace workspace(call, given_workspace, plan.least_workspace_bytes());
  if (!given_workspace.is_none()) {
    for (const Array* array : {&call.first(), &k, &v, &out}) workspace.check_apart_from(*array);
    for (const Array& array : options) workspace.check_apart_from(array);
    for (const Array& array : step_arrays) workspace.check_apart_from(array);
  }
  {
    const Lender lender = lend(options);
    const Unlocked unlocked;
    if (step) {
      plan.step(tensors(), *step, workspace.execution());
    } else {
      plan.run(tensors(), workspace.execution());
    }
  }
  call.launched(out.view);
  if (step) {
    call.overwrote(k);
    call.overwrote(v);
  }
  if (out_is_callers) call.overwrote(out);
  nb::object result = out_is_callers ? out.object : call.deliver(out);
  return return_lse ? nb::make_tuple(result, call.deliver(lse)) : result;
}

void Layer::allocate_results(bool return_lse) {
  TensorView shape = call.first().view;
  if (shape.rank > 0 && v.view.rank > 0) {
    shape.shape[shape.rank - 1] = v.view.shape[v.view.rank - 1];
  }
  if (!out.view) out = call.allocate("out", shape);
  shape.rank = std::max(shape.rank - 1, 0);
  if (return_lse && !lse.view) lse = call.allocate("lse", shape, true);
}

}  // namespace regard::python
