// What `regard.cudnn` calls.
#include "regard/cudnn.hpp"

#include <algorithm>

#include "backends/cudnn/library.hpp"
#include "bindings.hpp"
#include "gil.hpp"
#include "options.hpp"
#include "values.hpp"

namespace regard::python {
namespace {

void warm(nb::handle q, nb::handle k, nb::handle v, nb::handle max_batch, const nb::dict& options) {
  Call call("q", q, stream_among(options));
  const Array keys = call.array("k", k);
  const Array values = call.array("v", v);
  const ParsedOptions parsed = parse_options(call, options, Access::read);
  Array out;
  Array lse;
  if (!parsed.out.is_none()) {
    out = call.array("out", parsed.out, Access::write);
    TensorView rows = out.view;
    rows.rank = std::max(rows.rank - 1, 0);
    if (parsed.options.return_lse) lse = call.allocate("lse", rows, true);
  }
  const std::int64_t sequences = to_integer("max_batch", max_batch);
  const Unlocked unlocked;
  cudnn::warm({call.first().view, keys.view, values.view, out.view, lse.view}, parsed.options,
              sequences);
}

}  // namespace

void bind_cudnn(nb::module_& module) {
  using nb::arg;
  module.def("cudnn_warm", warm, arg("q").none(), arg("k").none(), arg("v").none(),
             arg("max_batch").none(), arg("options"));
  module.def("cudnn_plans_built", cudnn::plans_built);
  module.def("cudnn_add_library_directory",
             [](const nb::bytes& directory) { cudnn::add_library_directory(directory.c_str()); });
}

}  // namespace regard::python
