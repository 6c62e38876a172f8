// The keyword options of `attention` and `plan`.
#pragma once

#include <string_view>
#include <vector>

#include "call.hpp"
#include "regard/request.hpp"

namespace regard::python {

struct ParsedOptions {
  Options options{};
  std::vector<Array> arrays{};  // What the views in `options` point to.
  nb::object out = nb::none();
};

/// It is needed before any array is taken, so `parse_options` passes over it.
nb::handle stream_among(const nb::dict& options);

/// None stands for an option left out. An unknown name throws `InvalidType`.
ParsedOptions parse_options(Call& call, const nb::dict& given, Access access);

/// Each option's name, and a word for the values that it takes.
nb::dict option_kinds();

/// A number, or an array, which is added to `arrays`.
KvScale parse_scale(Call& call, std::string_view name, nb::handle value, Access access,
                    std::vector<Array>& arrays);

}  // namespace regard::python
