// `select`, `backends` and `platforms`.
#include "regard/selection.hpp"

#include <nanobind/stl/string.h>

#include <utility>

#include "bindings.hpp"
#include "regard/backend.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

using namespace nb::literals;

template <class Enum>
nb::object names_of(EnumSet<Enum> set) {
  nb::list names;
  for (const Enum member : set.members()) names.append(to_str(name_of(member)));
  return nb::frozenset(names);
}

nb::dict backends() {
  static constinit Imported record("regard._reports", "Capabilities");
  nb::dict all;
  for (const Backend* backend : Registry::global().backends()) {
    const Capabilities declared = backend->capabilities();
    all[to_str(backend->name())] = record(
        "device"_a = to_str(name_of(declared.device)),
        "compute_capabilities"_a = Sizes(declared.compute_capabilities),
        "attn_types"_a = names_of(declared.attn_types), "dtypes"_a = names_of(declared.dtypes),
        "kv_cache_dtypes"_a = names_of(declared.kv_cache_dtypes),
        "head_sizes"_a = Sizes(declared.head_sizes), "block_sizes"_a = Sizes(declared.block_sizes),
        "features"_a = names_of(declared.features));
  }
  return all;
}

/// Each present platform's name, and its product's.
nb::dict platforms() {
  nb::dict products;
  for (const Platform* present : available_platforms()) {
    products[to_str(present->name())] = present->info().product;
  }
  return products;
}

const Platform& to_platform(nb::handle name) {
  if (!name.is_none()) return platform(to_text("platform", name));
  const std::vector<const Platform*> present = available_platforms();
  return *present[present.size() > 1 ? 1 : 0];
}

nb::object select_backend(nb::handle config, nb::handle platform, nb::handle backend,
                          nb::handle without) {
  if (!nb::isinstance<Config>(config)) wrong_type("config", config, "a regard.Config");
  SelectOptions options{.backend = to_backend(backend)};
  if (!without.is_none()) {
    if (nb::isinstance<nb::str>(without) || !nb::isinstance<nb::iterable>(without)) {
      wrong_type("without", without, "a list of names");
    }
    for (const nb::handle name : without) {
      options.without.emplace_back(to_text("an entry of without", name));
    }
  }
  return to_python(select(nb::cast<Config>(config), to_platform(platform), options));
}

void bind_sizes(nb::module_& module) {
  const auto fields = [](const Sizes& self) {
    return nb::make_tuple(self.step, self.least, self.most);
  };
  nb::class_<Sizes>(module, "Sizes", "A set of sizes: test with `in`, and read with `str`.")
      .def(
          "__contains__",
          [](const Sizes& self, nb::handle size) {
            int value = 0;
            return nb::try_cast(size, value) && self.contains(value);
          },
          "size"_a.none())
      .def("__str__", [](const Sizes& self) { return to_string(self); })
      .def("__repr__", [](const Sizes& self) { return "<Sizes: " + to_string(self) + ">"; })
      .def(
          "__eq__",
          [fields](const Sizes& self, const Sizes& other) {
            return fields(self).equal(fields(other));
          },
          nb::is_operator())
      .def("__hash__", [fields](const Sizes& self) { return nb::hash(fields(self)); })
      .def("__getstate__", fields)
      .def("__setstate__", [](Sizes& self, const nb::tuple& state) {
        new (&self)
            Sizes{nb::cast<int>(state[0]), nb::cast<int>(state[1]), nb::cast<int>(state[2])};
      });
}

}  // namespace

nb::object to_python(const Selection& selection) {
  static constinit Imported record("regard._reports", "Selection");
  static constinit Imported reason("regard._reports", "Reason");
  nb::dict rejected;
  for (const auto& [backend, reasons] : selection.rejected) {
    nb::list sentences;
    for (const auto& [code, message] : reasons) sentences.append(reason(code, message));
    rejected[to_str(backend)] = sentences;
  }
  nb::list alternatives;
  for (const std::string& name : selection.alternatives) alternatives.append(name);
  return record(
      "config"_a = Config(selection.config), "platform"_a = selection.platform,
      "backend"_a = selection.backend,
      "forced_by"_a = selection.forced_by.empty() ? nb::none() : nb::cast(selection.forced_by),
      "rejected"_a = rejected, "alternatives"_a = alternatives, "_report"_a = to_string(selection));
}

void bind_selection(nb::module_& module) {
  bind_sizes(module);
  module.def("select", select_backend, "config"_a.none(), "platform"_a.none(), "backend"_a.none(),
             "without"_a.none());
  module.def("backends", backends);
  module.def("platforms", platforms);
  module.def("built_with_cuda", built_with_cuda);
}

}  // namespace regard::python
