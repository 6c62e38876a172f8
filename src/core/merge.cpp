#include "regard/merge.hpp"

#include <string>

#include "core/arguments.hpp"
#include "core/strides.hpp"
#include "core/text.hpp"
#include "regard/platform.hpp"

namespace regard {
namespace {

Partial checked_part(const Partial& part, const std::string& out_name, const std::string& lse_name,
                     const TensorView& first) {
  Argument(out_name, part.out)
      .on(first.device)
      .of({first.dtype})
      .shaped_as(first, "outs[0]'s shape");
  Argument(lse_name, part.lse)
      .on(first.device)
      .of({DType::float32})
      .shaped_as(without_last_axis(first), "outs[0]'s shape without its last axis");
  return {with_rank(part.out, 4), with_rank(part.lse, 3)};
}

}  // namespace

void merge(const Merge& merge, Stream stream) {
  if (merge.parts.empty()) fail("outs is empty; merge needs at least one part");
  const TensorView& first = merge.parts.front().out;
  Argument("outs[0]", first).of(kRealDTypes);
  if (first.rank == 0) fail("outs[0] has shape []; expected [..., size]");

  Merge checked{.result = checked_part(merge.result, "out", "lse", first)};
  const Argument out("out", merge.result.out);
  const Argument lse("lse", merge.result.lse);
  out.writable();
  lse.writable().apart_from("out", merge.result.out);
  for (std::size_t index = 0; index < merge.parts.size(); ++index) {
    const Partial& part = merge.parts[index];
    const std::string out_name = concat("outs[", index, ']');
    const std::string lse_name = concat("lses[", index, ']');
    checked.parts.push_back(checked_part(part, out_name, lse_name, first));
    for (const Argument& output : {out, lse}) {
      output.apart_from(out_name, part.out).apart_from(lse_name, part.lse);
    }
  }
  if (merge.result.lse.elements() != 0) platform(first.device).merge(checked, stream);
}

}  // namespace regard
