// `measure` and `Tuner`, behind `regard bench` and `regard tune`.
#include "regard/measure.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <optional>

#include "bindings.hpp"
#include "gil.hpp"
#include "regard/tune.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

using namespace nb::literals;

/// A list of `kCount` integers.
template <std::size_t kCount>
std::array<std::int64_t, kCount> to_integers(std::string_view name, nb::handle value,
                                             std::string_view expected) {
  if (!is_list(value) || nb::len(value) != kCount) wrong_type(name, value, expected);
  std::array<std::int64_t, kCount> numbers{};
  for (std::size_t index = 0; index < kCount; ++index)
    numbers[index] = to_integer(name, value[index]);
  return numbers;
}

std::vector<SequenceGroup> to_sequences(std::string_view name, nb::handle value) {
  if (!is_list(value)) wrong_type(name, value, "a list");
  std::vector<SequenceGroup> groups;
  for (const nb::handle group : value) {
    const auto [count, queries, keys] =
        to_integers<3>("an entry of seqs", group, "[count, query length, key length]");
    groups.push_back({count, queries, keys});
  }
  return groups;
}

SharedPrefix to_prefix(std::string_view name, nb::handle value) {
  const auto [groups, tokens] = to_integers<2>(name, value, "[groups, tokens]");
  return {groups, tokens};
}

MaskKind to_mask_kind(std::string_view name, nb::handle value) {
  return parse_mask_kind(to_text(name, value));
}

/// From a `regard._workloads.Workload`, whose fields may hold whatever a file did.
Workload to_workload(nb::handle row, nb::handle dtype) {
  const auto field = [&](const char* name, auto convert) { return convert(name, row.attr(name)); };
  const auto optional = [&](const char* name, auto convert) {
    return row.attr(name).is_none() ? std::nullopt : std::optional(field(name, convert));
  };
  const DType queries = to_dtype("dtype", dtype);
  const int head_size = field("head_size", to_int);
  Workload workload{
      .sequences = field("seqs", to_sequences),
      .attn_type = parse_attn_type(to_text("type", row.attr("type"))),
      .dtype = queries,
      .kv_cache_dtype = field("fp8", to_flag) ? DType::float8_e4m3 : queries,
      .num_heads = field("heads", to_int),
      .num_kv_heads = field("kv_heads", to_int),
      .head_size = head_size,
      .value_size = optional("value_size", to_int).value_or(head_size),
      .window = field("window", to_window),
      .softcap = optional("softcap", to_real),
      .top_k = optional("top_k", to_integer),
      .block_size = optional("block_size", to_int),
      .fused_qkv = field("fused_qkv", to_flag),
      .use_mla = field("mla", to_flag),
      .has_sink = field("sinks", to_flag),
      .has_alibi = field("alibi", to_flag),
      .vision = field("vision", to_flag),
      .batch_invariant = field("batch_invariant", to_flag),
      .mask = optional("mask", to_mask_kind),
      .shared_prefix = optional("shared_prefix", to_prefix),
      .context = optional("context", to_integer),
  };
  if (workload.block_size) workload.context = field("planned_context", to_integer);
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
    const Unlocked unlocked;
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
    const Unlocked unlocked;
    found = tuner.tune(config, sides, [&](const std::string& step) {
      const Locked locked;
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
  module.def(
      "check_workload", [](nb::handle row) { check_workload(to_workload(row, row.attr("dtype"))); },
      arg("workload"));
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
