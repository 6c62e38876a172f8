// `Config`, bound from its one list of fields.
#include "regard/config.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <new>
#include <vector>

#include "bindings.hpp"
#include "core/text.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

void assign(int& field, const char* name, nb::handle value) { field = to_int(name, value); }
void assign(bool& field, const char* name, nb::handle value) { field = to_flag(name, value); }
void assign(DType& field, const char* name, nb::handle value) { field = to_dtype(name, value); }

void assign(std::optional<int>& field, const char* name, nb::handle value) {
  field = to_int(name, value);
}

void assign(AttnType& field, const char* name, nb::handle value) {
  field = parse_attn_type(to_text(name, value));
}

nb::object field_value(int value) { return nb::int_(value); }
nb::object field_value(bool value) { return nb::bool_(value); }
nb::object field_value(DType value) { return to_str(name_of(value)); }
nb::object field_value(AttnType value) { return to_str(name_of(value)); }
nb::object field_value(std::optional<int> value) {
  return value ? field_value(*value) : nb::none();
}

std::vector<const char*> field_names() {
  std::vector<const char*> names;
  const Config any;
  for_each_field(any, [&](const char* name, const auto& /*field*/) { names.push_back(name); });
  return names;
}

/// The value given for a field; an invalid handle if it was left out or is None.
nb::handle lookup(const nb::dict& given, const char* name) {
  const nb::handle value = PyDict_GetItemString(given.ptr(), name);
  return value.is_none() ? nb::handle() : value;
}

Config overlaid(Config config, const nb::dict& given) {
  for_each_field(config, [&](const char* name, auto& field) {
    if (const nb::handle value = lookup(given, name); value.is_valid()) assign(field, name, value);
  });
  return config;
}

Config make_config(const nb::dict& given) {
  const std::vector<const char*> names = field_names();
  for (const auto& [key, value] : given) {
    const std::string_view name = to_text("a field's name", key);
    if (std::ranges::find(names, name) == names.end()) {
      fail<InvalidType>("Config has no field '", name, "'; known fields: ", join(names));
    }
  }
  if (!lookup(given, "head_size").is_valid()) fail<InvalidType>("Config needs head_size");

  // The first pass finds the fields that others take their defaults from.
  const Config first = overlaid({}, given);
  const bool implies_encoder =
      !lookup(given, "attn_type").is_valid() && (first.vision || !first.causal);
  const Config defaults{.head_size = first.head_size,
                        .num_heads = first.num_heads,
                        .dtype = first.dtype,
                        .attn_type = implies_encoder ? AttnType::encoder : first.attn_type};
  const Config config = overlaid(defaults, given);
  validate(config);
  return config;
}

nb::dict to_dict(const Config& config) {
  nb::dict fields;
  for_each_field(config,
                 [&](const char* name, const auto& field) { fields[name] = field_value(field); });
  return fields;
}

nb::object get_field(const Config& config, std::string_view wanted) {
  nb::object found;
  for_each_field(config, [&](std::string_view name, const auto& field) {
    if (name == wanted) found = field_value(field);
  });
  return found;
}

}  // namespace

void bind_config(nb::module_& module) {
  nb::class_<Config> type(
      module, "Config", nb::is_final(),
      "All that selection may look at: an immutable, hashable value made from keywords.\n\n"
      "Only `head_size` is required. `value_size`, `num_kv_heads`, `kv_cache_dtype` and `causal`\n"
      "follow `head_size`, `num_heads`, `dtype` and `attn_type`. `attn_type` is \"decoder\", or\n"
      "\"encoder\" with `vision=True` or `causal=False`. `repr` shows every field.");
  type.def("__init__",
           [](Config* self, const nb::args& positional, const nb::kwargs& fields) {
             if (!positional.empty()) {
               fail<InvalidType>("Config takes keywords only, as in Config(head_size=64)");
             }
             new (self) Config(make_config(fields));
           })
      .def("__repr__", [](const Config& self) { return to_string(self); })
      .def(
          "__eq__", [](const Config& self, const Config& other) { return self == other; },
          nb::is_operator())
      .def("__hash__", [](const Config& self) { return std::hash<Config>{}(self); })
      .def("__getstate__", to_dict)
      .def("__setstate__",
           [](Config& self, const nb::dict& fields) { new (&self) Config(make_config(fields)); });
  for (const char* name : field_names()) {
    type.def_prop_ro(name, [name](const Config& self) { return get_field(self, name); });
  }
}

}  // namespace regard::python
