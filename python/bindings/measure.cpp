// `measure` and `Tuner`, behind `regard bench` and `regard tune`.
#include "regard/measure.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "regard/tune.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

using namespace nb::literals;

/// From a `regard._workloads.Workload`.
Workload to_workload(nb::handle row, nb::handle dtype) {
  Workload workload{
      .attn_type = parse_attn_type(nb::cast<std::string>(row.attr("type"))),
      .dtype = to_dtype("dtype", dtype),
      .num_heads = nb::cast<int>(row.attr("heads")),
      .num_kv_heads = nb::cast<int>(row.attr("kv_heads")),
      .head_size = nb::cast<int>(row.attr("head_size")),
      .window = to_window("window", row.attr("window")),
      .block_size = nb::cast<std::optional<int>>(row.attr("block_size")),
      .fused_qkv = nb::cast<bool>(row.attr("fused_qkv")),
      .use_mla = nb::cast<bool>(row.attr("mla")),
      .vision = nb::cast<bool>(row.attr("vision")),
  };
  workload.value_size =
      nb::cast<std::optional<int>>(row.attr("value_size")).value_or(workload.head_size);
  for (const nb::handle group : row.attr("seqs")) {
    const auto [count, queries, keys] = nb::cast<std::array<std::int64_t, 3>>(group);
    workload.sequences.push_back({count, queries, keys});
  }
  return workload;
}

nb::object to_record(const Comparison& found) {
  static constinit Imported measurement("regard._workloads", "Measurement");
  static constinit Imported comparison("regard._workloads", "Comparison");
  nb::list measurements;
  for (const Measurement& one : found.measurements) {
    measurements.append(measurement("backend"_a = one.backend, "description"_a = one.description,
                                    "seconds"_a = one.seconds, "operations"_a = one.operations,
                                    "error"_a = one.error, "checked_rows"_a = one.checked_rows,
                                    "passed"_a = one.passed));
  }
  return comparison("selection"_a = to_python(found.selection), "operations"_a = found.operations,
                    "tolerance"_a = found.tolerance, "measurements"_a = measurements);
}

nb::object measure_workload(nb::handle row, nb::handle dtype, nb::handle platform,
                            double max_seconds) {
  const Workload workload = to_workload(row, dtype);
  const Platform& device = to_platform(platform);
  Comparison found;
  {
    const nb::gil_scoped_release unlocked;
    found = measure(workload, device, {.max_seconds = max_seconds});
  }
  return to_record(found);
}

nb::object tune(Tuner& tuner, const Config& config, nb::handle window, nb::handle on_step) {
  static constinit Imported trial("regard._workloads", "Trial");
  static constinit Imported tuning("regard._workloads", "Tuning");
  const Window sides = to_window("window", window);
  Tuning found;
  {
    const nb::gil_scoped_release unlocked;
    found = tuner.tune(config, sides, [&](const std::string& step) {
      const nb::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      on_step(step);
    });
  }
  nb::list trials;
  for (const auto& [name, comparison] : found.trials)
    trials.append(trial(name, to_record(comparison)));
  return tuning(found.result.ranking, found.result.failed, trials);
}

}  // namespace

void bind_measure(nb::module_& module) {
  using nb::arg;
  module.def("measure", measure_workload, arg("workload"), arg("dtype"), arg("platform"),
             arg("max_seconds"));
  nb::class_<Tuner>(module, "Tuner")
      .def(
          "__init__",
          [](Tuner* self, nb::handle platform, double max_seconds) {
            new (self) Tuner(to_platform(platform), max_seconds);
          },
          arg("platform").none(), arg("max_seconds"))
      .def_prop_ro("platform", [](const Tuner& self) { return self.platform().name(); })
      .def(
          "steps",
          [](const Tuner& self, const Config& config, nb::handle window) {
            return self.steps(config, to_window("window", window));
          },
          arg("config"), arg("window"))
      .def("tune", tune, arg("config"), arg("window"), arg("on_step"))
      .def(
          "save",
          [](const Tuner& self, nb::handle path) {
            write_profile(self.profile(), to_path("path", path));
          },
          arg("path"));
}

}  // namespace regard::python
