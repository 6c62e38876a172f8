#include "core/snapshot.hpp"

#include <algorithm>
#include <string>

#include "core/indices.hpp"
#include "core/scalar.hpp"
#include "core/text.hpp"

namespace regard {

Snapshot::Snapshot(const Batch& batch, Stream stream) {
  const auto keep = [&](std::string_view name, const TensorView& array) {
    if (!array) return;
    HostMirror mirror(stream);
    const TensorView host = mirror.of(array);
    Values values{name, host.rank == 2 ? host.shape[1] : 0};
    for (std::int64_t row = 0; row < host.shape[0]; ++row) {
      for (std::int64_t column = 0; column < (host.rank == 2 ? values.columns : 1); ++column)
        values.entries.push_back(index_at(host, row, column));
    }
    arrays_.push_back(std::move(values));
  };
  keep("cu_seqlens_q", batch.queries.offsets);
  keep("seq_starts_q", batch.queries.starts);
  keep("seq_lens_q", batch.queries.lengths);
  keep("cu_seqlens_k", batch.keys.offsets);
  keep("seq_starts", batch.keys.starts);
  keep("seq_lens", batch.keys.lengths);
  keep("block_table", batch.block_table);
}

void Snapshot::check_same_as(const Snapshot& prepared) const {
  for (std::size_t n = 0; n < arrays_.size(); ++n) {
    const auto& [name, columns, entries] = arrays_[n];
    const auto [now, then] = std::ranges::mismatch(entries, prepared.arrays_[n].entries);
    if (now == entries.end()) continue;
    const std::int64_t index = now - entries.begin();
    const std::string place =
        columns == 0 ? concat(index) : concat(index / columns, ", ", index % columns);
    fail(name, '[', place, "] is ", *now, ", but was ", *then,
         " when the plan was prepared; call prepare() again");
  }
}

}  // namespace regard
