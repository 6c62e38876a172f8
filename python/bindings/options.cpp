#include "options.hpp"

#include <array>

#include "core/text.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

/// One option on its way into `parsed`.
struct Given {
  Call& call;
  Access access;
  std::string_view name;
  nb::handle value;
  ParsedOptions& parsed;
};

template <auto kField, Elements kElements = Elements::indices>
void set_array(const Given& given) {
  std::vector<Array>& arrays = given.parsed.arrays;
  arrays.push_back(given.call.array_or_list(given.name, given.value, kElements, given.access));
  given.parsed.options.*kField = arrays.back().view;
}

template <auto kField, auto kConvert>
void set_value(const Given& given) {
  given.parsed.options.*kField = kConvert(given.name, given.value);
}

template <auto kField>
void set_scale(const Given& given) {
  given.parsed.options.*kField =
      parse_scale(given.call, given.name, given.value, given.access, given.parsed.arrays);
}

AttnType to_attn_type(std::string_view name, nb::handle value) {
  return parse_attn_type(to_text(name, value));
}

struct Option {
  std::string_view name;
  void (*set)(const Given&);
};

constexpr auto kOptions = std::to_array<Option>({
    {"cu_seqlens_q", set_array<&Options::cu_seqlens_q>},
    {"cu_seqlens_k", set_array<&Options::cu_seqlens_k>},
    {"seq_lens", set_array<&Options::seq_lens>},
    {"seq_lens_q", set_array<&Options::seq_lens_q>},
    {"seq_starts", set_array<&Options::seq_starts>},
    {"seq_starts_q", set_array<&Options::seq_starts_q>},
    {"block_table", set_array<&Options::block_table>},
    {"attn_type", set_value<&Options::attn_type, to_attn_type>},
    {"causal", set_value<&Options::causal, to_flag>},
    {"scale", set_value<&Options::scale, to_real>},
    {"window", set_value<&Options::window, to_window>},
    {"softcap", set_value<&Options::softcap, to_real>},
    {"alibi_slopes", set_array<&Options::alibi_slopes, Elements::reals>},
    {"sinks", set_array<&Options::sinks, Elements::reals>},
    {"mask", set_array<&Options::mask, Elements::reals_or_flags>},
    {"prefix_ranges", set_array<&Options::prefix_ranges>},
    {"indices", set_array<&Options::indices>},
    {"k_scale", set_scale<&Options::k_scale>},
    {"v_scale", set_scale<&Options::v_scale>},
    {"max_seqlen_q", set_value<&Options::max_seqlen_q, to_integer>},
    {"max_seqlen_k", set_value<&Options::max_seqlen_k, to_integer>},
    {"backend", [](const Given& given) { given.parsed.options.backend = to_backend(given.value); }},
    {"vision", set_value<&Options::vision, to_flag>},
    {"out", [](const Given& given) { given.parsed.out = nb::borrow(given.value); }},
    {"return_lse", set_value<&Options::return_lse, to_flag>},
    {"batch_invariant", set_value<&Options::batch_invariant, to_flag>},
    {"validate", set_value<&Options::validate, to_flag>},
});

const Option& find_option(std::string_view name) {
  for (const Option& option : kOptions) {
    if (option.name == name) return option;
  }
  fail<InvalidType>("unknown option '", name, "'; known options: ",
                    join(kOptions, [](const Option& option) { return option.name; }));
}

}  // namespace

ParsedOptions parse_options(Call& call, const nb::dict& given, Access access) {
  ParsedOptions parsed;
  for (const auto& [key, value] : given) {
    const Option& option = find_option(to_text("an option's name", key));
    if (!value.is_none()) option.set({call, access, option.name, value, parsed});
  }
  return parsed;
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
