// What `regard._adapters.outline` calls. It gives arrays of the right shapes and dtypes.
#include "outline/outline.hpp"

#include "bindings.hpp"
#include "call.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

/// `call` is a `spans.Call`, and `arrays` are the fields of an `Outline`.
void draw_outline(nb::handle call, const nb::tuple& arrays, int unit, std::int64_t pitch) {
  Call running("blind", arrays[4], nb::none());
  const auto view = [&](nb::handle array) {
    return array.is_none() ? TensorView{} : running.array("indices", array).view;
  };
  const auto option = [&](const char* name) {
    return view(call.attr("options").attr("get")(name));
  };
  const auto number = [&](const char* name) {
    const nb::object value = call.attr(name);
    return value.is_none() ? Window::kUnbounded : to_integer(name, value);
  };
  const outline::Source source{
      .batch = number("batch"),
      .queries = {.tokens = number("q_tokens"),
                  .offsets = option("cu_seqlens_q"),
                  .starts = option("seq_starts_q"),
                  .lengths = option("seq_lens_q")},
      .keys = {.tokens = number("k_tokens"),
               .offsets = option("cu_seqlens_k"),
               .starts = option("seq_starts"),
               .lengths = option("seq_lens")},
      .block_table = option("block_table"),
      .blocks = number("blocks"),
      .block_size = number("block_size"),
      .pitch = pitch,
      .window = {number("left"), number("right")},
      .unit = static_cast<outline::Unit>(unit),
  };
  outline::draw(
      source,
      {view(arrays[0]), view(arrays[1]), view(arrays[2]), view(arrays[3]), running.first().view},
      running.stream());
}

void clear_blind_rows(nb::handle out, nb::handle blind) {
  Call call("out", out, nb::none());
  outline::clear_blind_rows(call.first().view, call.array("blind", blind).view, call.stream());
}

}  // namespace

void bind_outline(nb::module_& module) {
  module.def("draw_outline", draw_outline);
  module.def("clear_blind_rows", clear_blind_rows);
}

}  // namespace regard::python
