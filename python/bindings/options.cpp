#include "options.hpp"

#include <optional>
#include <string>

#include "core/text.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

/// Stores a value in a field, by the field's type.
struct Setter {
  Call& call;
  Access access;
  std::string_view name;
  nb::handle value;
  std::vector<Array>& arrays;

  void operator()(TensorView& field, Elements elements) const {
    field = arrays.emplace_back(call.array_or_list(name, value, elements, access)).view;
  }
  void operator()(KvScale& field) const { field = parse_scale(call, name, value, access, arrays); }
  void operator()(bool& field) const { field = to_flag(name, value); }
  void operator()(double& field) const { field = to_real(name, value); }
  void operator()(std::int64_t& field) const { field = to_integer(name, value); }
  void operator()(Window& field) const { field = to_window(name, value); }
  void operator()(BlockMaskSize& field) const { field = to_block_mask_size(name, value); }
  void operator()(AttnType& field) const { field = parse_attn_type(to_text(name, value)); }
  void operator()(std::string& backend) const { backend = to_backend(value); }

  template <class Field>
  void operator()(std::optional<Field>& field) const {
    (*this)(field.emplace());
  }
};

/// False if there is no such option.
bool set_option(Options& options, const Setter& set) {
  bool known = false;
  for_each_option(options, [&](std::string_view name, auto& field, auto... elements) {
    if (known || name != set.name) return;
    known = true;
    if (!set.value.is_none()) set(field, elements...);
  });
  return known;
}

}  // namespace

nb::handle stream_among(const nb::dict& options) {
  static const nb::handle name = PyUnicode_InternFromString("stream");
  PyObject* given = PyDict_GetItem(options.ptr(), name.ptr());
  return given == nullptr ? Py_None : given;
}

ParsedOptions parse_options(Call& call, const nb::dict& given, Access access) {
  ParsedOptions parsed;
  for (const auto& [key, value] : given) {
    const std::string_view name = to_text("an option's name", key);
    if (name == "out") {
      parsed.out = nb::borrow(value);
    } else if (name != "stream" &&
               !set_option(parsed.options, {call, access, name, value, parsed.arrays})) {
      const nb::object known = nb::str(", ").attr("join")(option_kinds());
      fail<InvalidType>("unknown option '", name, "'; known options: ", to_text("names", known));
    }
  }
  return parsed;
}

nb::dict option_kinds() {
  const Overloaded kind_of{
      [](const TensorView&, Elements elements) {
        return elements == Elements::indices ? "indices"
               : elements == Elements::reals ? "reals"
                                             : "reals_or_flags";
      },
      [](const KvScale&) { return "scale"; },
      [](const Window&) { return "pair"; },
      [](const BlockMaskSize&) { return "pair"; },
      [](const std::optional<double>&) { return "number"; },
      [](const std::optional<std::int64_t>&) { return "integer"; },
      [](const std::optional<bool>&) { return "flag"; },
      [](bool) { return "flag"; },
      [](const std::optional<AttnType>&) { return "name"; },
      [](const std::string&) { return "name"; },
  };
  nb::dict kinds;
  const Options options;
  for_each_option(options, [&](const char* name, const auto& field, auto... elements) {
    kinds[name] = kind_of(field, elements...);
  });
  kinds["out"] = "result";
  kinds["stream"] = "stream";
  return kinds;
}

KvScale parse_scale(Call& call, std::string_view name, nb::handle value, Access access,
                    std::vector<Array>& arrays) {
  if (value.is_none()) return {};
  if (is_number(value)) return {.value = to_real(name, value)};
  if (!is_list(value) && !nb::hasattr(value, "__dlpack__")) {
    wrong_type(name, value, "a number or an array");
  }
  arrays.push_back(call.array_or_list(name, value, Elements::reals, access));
  return {.per_head = arrays.back().view};
}

}  // namespace regard::python
