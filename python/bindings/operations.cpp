// `write_kv`, `merge` and `rotary`.
#include <algorithm>
#include <vector>

#include "bindings.hpp"
#include "core/text.hpp"
#include "gil.hpp"
#include "options.hpp"
#include "regard/merge.hpp"
#include "regard/rotary.hpp"
#include "regard/write_kv.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

void write_cache(nb::handle k, nb::handle v, nb::handle k_cache, nb::handle v_cache,
                 nb::handle slots, nb::handle k_scale, nb::handle v_scale, nb::handle validate,
                 nb::handle stream) {
  Call call("k", k, stream);
  const Array values = call.array("v", v);
  const Array key_cache = call.array("k_cache", k_cache, Access::write);
  const Array value_cache = call.array("v_cache", v_cache, Access::write);
  const Array places = call.array_or_list("slots", slots, Elements::indices, Access::read);
  std::vector<Array> scales;
  const CacheWrite write{
      .k = call.first().view,
      .v = values.view,
      .k_cache = key_cache.view,
      .v_cache = value_cache.view,
      .slots = places.view,
      .k_scale = parse_scale(call, "k_scale", k_scale, Access::read, scales),
      .v_scale = parse_scale(call, "v_scale", v_scale, Access::read, scales),
      .validate = to_flag("validate", validate),
  };
  {
    const Unlocked unlocked;
    write_kv(write, call.stream());
  }
  call.launched(key_cache.view);
  call.overwrote(key_cache);
  call.overwrote(value_cache);
}

nb::object merge_parts(nb::handle outs, nb::handle lses, nb::handle stream) {
  if (!is_list(outs)) wrong_type("outs", outs, "a list of arrays");
  if (!is_list(lses)) wrong_type("lses", lses, "a list of arrays");
  const std::size_t count = nb::len(outs);
  if (nb::len(lses) != count) {
    fail("lses has ", nb::len(lses), " arrays, but outs has ", count, "; each part needs both");
  }
  if (count == 0) fail("outs is empty; merge needs at least one part");

  Call call("outs[0]", outs[0], stream);
  std::vector<Array> arrays;
  const auto take = [&](std::string_view name, nb::handle list, std::size_t index) {
    return arrays.emplace_back(call.array(concat(name, '[', index, ']'), list[index])).view;
  };
  Merge parts;
  for (std::size_t index = 0; index < count; ++index) {
    parts.parts.push_back({take("outs", outs, index), take("lses", lses, index)});
  }
  TensorView shape = call.first().view;
  const Array out = call.allocate("out", shape);
  shape.rank = std::max(shape.rank - 1, 0);
  const Array lse = call.allocate("lse", shape, true);
  parts.result = {out.view, lse.view};
  {
    const Unlocked unlocked;
    merge(parts, call.stream());
  }
  call.launched(lse.view);
  return nb::make_tuple(call.deliver(out), call.deliver(lse));
}

nb::object rotate(nb::handle q, nb::handle k, nb::handle cos, nb::handle sin,
                  nb::handle interleaved, nb::handle rotary_size, nb::handle inplace,
                  nb::handle stream) {
  const bool in_place = to_flag("inplace", inplace);
  Call call("q", q, stream);
  const Array keys = call.array("k", k);
  const Array cosines = call.array("cos", cos);
  const Array sines = call.array("sin", sin);
  const auto result = [&](std::string_view name, nb::handle given, const TensorView& shape) {
    return in_place ? call.array(name, given, Access::write) : call.allocate(name, shape);
  };
  const Array q_out = result("q", q, call.first().view);
  const Array k_out = result("k", k, keys.view);
  Rotation rotation{
      .q = call.first().view,
      .k = keys.view,
      .cos = cosines.view,
      .sin = sines.view,
      .q_out = q_out.view,
      .k_out = k_out.view,
      .interleaved = to_flag("interleaved", interleaved),
  };
  if (!rotary_size.is_none()) rotation.rotary_size = to_integer("rotary_size", rotary_size);
  {
    const Unlocked unlocked;
    rotary(rotation, call.stream());
  }
  call.launched(q_out.view.elements() != 0 ? q_out.view : k_out.view);
  if (!in_place) return nb::make_tuple(call.deliver(q_out), call.deliver(k_out));
  call.overwrote(q_out);
  call.overwrote(k_out);
  return nb::make_tuple(q, k);
}

}  // namespace

void bind_operations(nb::module_& module) {
  using nb::arg;
  module.def("write_kv", write_cache, arg("k").none(), arg("v").none(), arg("k_cache").none(),
             arg("v_cache").none(), arg("slots").none(), arg("k_scale").none(),
             arg("v_scale").none(), arg("validate").none(), arg("stream") = nb::none());
  module.def("merge", merge_parts, arg("outs").none(), arg("lses").none(),
             arg("stream") = nb::none());
  module.def("rotary", rotate, arg("q").none(), arg("k").none(), arg("cos").none(),
             arg("sin").none(), arg("interleaved").none(), arg("rotary_size").none(),
             arg("inplace").none(), arg("stream") = nb::none());
}

}  // namespace regard::python
