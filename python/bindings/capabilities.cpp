// `Sizes`, and capabilities as Python records.
#include "regard/capabilities.hpp"

#include <nanobind/stl/string.h>

#include "bindings.hpp"
#include "core/devices.hpp"
#include "core/text.hpp"
#include "platform/platforms.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

using namespace nb::literals;

nb::handle record_type() {
  static constinit Imported type("regard._reports", "Capabilities");
  return *type;
}

template <class Enum>
nb::object names_of(EnumSet<Enum> set) {
  nb::list names;
  for (const Enum member : set.members()) names.append(to_str(name_of(member)));
  return nb::frozenset(names);
}

template <class Parse>
auto to_set(nb::handle declared, const char* field, Parse parse) {
  const nb::object names = declared.attr(field);
  if (nb::isinstance<nb::str>(names) || !nb::isinstance<nb::iterable>(names)) {
    wrong_type(field, names, "a set of names");
  }
  EnumSet<decltype(parse(""))> set;
  for (const nb::handle name : names)
    set.insert(parse(to_text(concat("an entry of ", field), name)));
  return set;
}

Sizes to_sizes(nb::handle declared, const char* field) {
  const nb::object sizes = declared.attr(field);
  if (!nb::isinstance<Sizes>(sizes)) wrong_type(field, sizes, "a regard.Sizes");
  return nb::cast<Sizes>(sizes);
}

void make_sizes(Sizes* self, nb::handle step, nb::handle least, nb::handle most,
                nb::handle powers_of_two) {
  Sizes sizes{to_int("step", step), to_int("least", least),
              most.is_none() ? Sizes::kUnbounded : to_int("most", most),
              to_flag("powers_of_two", powers_of_two)};
  if (sizes.step < 1) fail("step is ", sizes.step, "; it must be at least 1");
  if (sizes.least < 1) fail("least is ", sizes.least, "; it must be at least 1");
  sizes.least = std::max(sizes.least, sizes.step);
  new (self) Sizes(sizes);
}

nb::tuple fields(const Sizes& self) {
  return nb::make_tuple(self.step, self.least, self.most, self.only_powers_of_two);
}

}  // namespace

Capabilities to_capabilities(nb::handle declared) {
  if (!nb::isinstance(declared, record_type()))
    wrong_type("capabilities", declared, "a regard.Capabilities");
  const auto dtype = [](std::string_view name) { return parse_dtype(name); };
  const Capabilities capabilities{
      .device = device_type_named(to_text("device", declared.attr("device"))),
      .compute_capabilities = to_sizes(declared, "compute_capabilities"),
      .attn_types = to_set(declared, "attn_types", parse_attn_type),
      .dtypes = to_set(declared, "dtypes", dtype),
      .kv_cache_dtypes = to_set(declared, "kv_cache_dtypes", dtype),
      .head_sizes = offered_head_sizes(to_sizes(declared, "head_sizes")),
      .block_sizes = to_sizes(declared, "block_sizes"),
      .features = to_set(declared, "features", parse_feature),
      .latent_head_sizes = offered_head_sizes(to_sizes(declared, "latent_head_sizes")),
      .latent_value_sizes = offered_head_sizes(to_sizes(declared, "latent_value_sizes")),
  };
  if (!is_known(capabilities.device)) {
    fail("device is '", name_of(capabilities.device),
         "'; expected cpu, cuda or a loaded platform's name");
  }
  validate(capabilities);
  return capabilities;
}

nb::object to_python(const Capabilities& declared) {
  return record_type()(
      "device"_a = to_str(name_of(declared.device)),
      "compute_capabilities"_a = Sizes(declared.compute_capabilities),
      "attn_types"_a = names_of(declared.attn_types), "dtypes"_a = names_of(declared.dtypes),
      "kv_cache_dtypes"_a = names_of(declared.kv_cache_dtypes),
      "head_sizes"_a = Sizes(declared.head_sizes), "block_sizes"_a = Sizes(declared.block_sizes),
      "features"_a = names_of(declared.features),
      "latent_head_sizes"_a = Sizes(declared.latent_head_sizes),
      "latent_value_sizes"_a = Sizes(declared.latent_value_sizes));
}

void bind_capabilities(nb::module_& module) {
  nb::class_<Sizes>(
      module, "Sizes",
      "The multiples of `step` from `least` to `most`, or only the powers of two among them.")
      .def("__init__", make_sizes, nb::kw_only(), "step"_a = 1, "least"_a = 1,
           "most"_a = nb::none(), "powers_of_two"_a = false)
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
          "__eq__", [](const Sizes& self, const Sizes& other) { return self == other; },
          nb::is_operator())
      .def("__hash__", [](const Sizes& self) { return nb::hash(fields(self)); })
      .def("__getstate__", fields)
      .def("__setstate__", [](Sizes& self, const nb::tuple& state) {
        make_sizes(&self, state[0], state[1], state[2], state[3]);
      });
}

}  // namespace regard::python
