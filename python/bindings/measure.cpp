// `measure`, behind `regard bench`.
#include "regard/measure.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

/// From a `regard._workloads.Workload`.
Workload to_workload(nb::handle row, nb::handle dtype) {
  const auto [left, right] = nb::cast<std::array<std::int64_t, 2>>(row.attr("window"));
  Workload workload{
      .attn_type = parse_attn_type(nb::cast<std::string>(row.attr("type"))),
      .dtype = to_dtype("dtype", dtype),
      .num_heads = nb::cast<int>(row.attr("heads")),
      .num_kv_heads = nb::cast<int>(row.attr("kv_heads")),
      .head_size = nb::cast<int>(row.attr("head_size")),
      .window = {left, right},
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

nb::object measure_workload(nb::handle row, nb::handle dtype, const std::string& platform_name,
                            double max_seconds) {
  using namespace nb::literals;
  static constinit Imported measurement("regard._workloads", "Measurement");
  static constinit Imported comparison("regard._workloads", "Comparison");
  const Workload workload = to_workload(row, dtype);
  Comparison found;
  {
    const nb::gil_scoped_release unlocked;
    found = measure(workload, platform(platform_name), max_seconds);
  }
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

}  // namespace

void bind_measure(nb::module_& module) {
  using nb::arg;
  module.def("measure", measure_workload, arg("workload"), arg("dtype"), arg("platform"),
             arg("max_seconds"));
}

}  // namespace regard::python
