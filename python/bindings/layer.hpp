// The arrays of one layer, and running a plan on them.
#pragma once

#include <optional>
#include <vector>

#include "call.hpp"
#include "loans.hpp"
#include "options.hpp"
#include "regard/backend.hpp"

namespace regard::python {

/// The arguments of a step, as Python gives them.
struct StepArguments {
  nb::handle new_k;
  nb::handle new_v;
  nb::handle cos;
  nb::handle sin;
  nb::handle positions;
  nb::handle interleaved;
  nb::handle rotary_start;
  nb::handle cached;
};

/// `out` and `lse` are absent until they are given or allocated.
struct Layer {
  Layer(nb::handle q, nb::handle k, nb::handle v, nb::handle stream, Access keys = Access::read)
      : call("q", q, stream), k(call.array("k", k, keys)), v(call.array("v", v, keys)) {}

  Tensors tensors() const { return {call.first().view, k.view, v.view, out.view, lse.view}; }

  Lender lend(const std::vector<Array>& options) const {
    const bool spare = out.library == Library::torch && !out_is_callers;
    return {{turned.view ? &turned : &call.first(), &k, &v, &out, &lse},
            options,
            spare ? &out : nullptr};
  }

  /// A caller's `out` takes part in planning, since its layout may rule a backend out.
  ParsedOptions take_options(const nb::dict& options, Access access);
  void take_out(nb::handle given);

  /// Makes the run a step. `k` and `v` must have been taken for writing.
  void take_step(const StepArguments& given);

  nb::object run(const Plan& plan, const std::vector<Array>& options, nb::handle given_workspace);

  Call call;
  Array k;
  Array v;
  Array out;
  Array lse;
  bool out_is_callers = false;
  std::optional<NewTokens> step;
  std::vector<Array> step_arrays;
  Array turned;

 private:
  /// Shapes follow the arrays as they are; the core then checks those.
  void allocate_results(bool return_lse);
};

}  // namespace regard::python
