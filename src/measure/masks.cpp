#include "measure/masks.hpp"

#include <algorithm>
#include <array>
#include <random>

#include "core/integers.hpp"
#include "core/text.hpp"

namespace regard {
namespace {

constexpr std::array<std::string_view, 5> kNames{"bias", "key_gap", "segments", "tree", "blocks"};

/// Calls `visit(begin, end)` for each run of keys that query `index` sees.
template <class Visit>
void for_each_run(MaskKind kind, const SequenceGroup& group, std::int64_t index, Visit visit) {
  const std::int64_t keys = group.key_length;
  const std::int64_t first_query = keys - group.query_length;
  const std::int64_t position = first_query + index;
  if (kind == MaskKind::key_gap) {  // The padding of a short prompt, between it and an image.
    visit(0, keys / 40);
    visit(keys / 9, keys);
  } else if (kind == MaskKind::segments) {  // Four images, each seeing itself.
    const std::array<std::int64_t, 5> edges{0, keys / 7, keys / 2, 4 * keys / 5, keys};
    const auto* const end = std::ranges::upper_bound(edges, position);
    visit(*(end - 1), *end);
  } else if (kind == MaskKind::tree) {  // The context, some earlier drafts, and itself.
    constexpr double kDraftsSeen = 0.3;
    std::mt19937 random(index);
    std::bernoulli_distribution is_seen(kDraftsSeen);
    visit(0, first_query);
    for (std::int64_t draft = first_query; draft <= position; ++draft) {
      if (draft == position || is_seen(random)) visit(draft, draft + 1);
    }
  } else {
    visit(0, keys);
  }
}

/// Calls `visit(column)` for a quarter of the squares in one row of a head's block mask.
template <class Visit>
void for_each_square(std::int64_t keys, std::int64_t head, std::int64_t row, Visit visit) {
  constexpr std::int64_t kStep = 4;
  const std::int64_t columns = divide_up(keys, measuring::kSquareSide);
  const std::int64_t seen = std::min(std::max<std::int64_t>(columns / kStep, 1), columns);
  for (std::int64_t pick = 0; pick < seen; ++pick) visit((head + row + pick * kStep) % columns);
}

}  // namespace

MaskKind parse_mask_kind(std::string_view name) {
  const auto* const found = std::ranges::find(kNames, name);
  if (found == kNames.end()) fail("mask is '", name, "'; known kinds: ", join(kNames));
  return static_cast<MaskKind>(found - kNames.begin());
}

namespace measuring {

std::string_view name_of(MaskKind kind) { return kNames.at(static_cast<std::size_t>(kind)); }

TensorView::Extents mask_shape(const Workload& workload) {
  const auto& [batch, queries, keys] = workload.sequences.front();
  if (workload.mask == MaskKind::bias) return {1, workload.num_heads, queries, keys};
  if (workload.mask == MaskKind::blocks)
    return {1, workload.num_heads, divide_up(queries, kSquareSide), divide_up(keys, kSquareSide)};
  if (workload.mask == MaskKind::key_gap) return {batch, 1, 1, keys};
  return {workload.mask == MaskKind::tree ? batch : 1, 1, queries, keys};
}

std::int64_t count_unmasked(MaskKind kind, const SequenceGroup& group, int heads,
                            std::int64_t index, Span range) {
  std::int64_t count = 0;
  const auto add = [&](std::int64_t begin, std::int64_t end) {
    const std::int64_t overlap =
        std::min(end, range.start + range.length) - std::max(begin, range.start);
    count += std::max<std::int64_t>(overlap, 0);
  };
  if (kind != MaskKind::blocks) {
    for_each_run(kind, group, index, add);
    return count * heads;
  }
  for (int head = 0; head < heads; ++head) {
    for_each_square(group.key_length, head, index / kSquareSide, [&](std::int64_t column) {
      add(column * kSquareSide, (column + 1) * kSquareSide);
    });
  }
  return count;
}

void mark_visible(const TensorView& mask, MaskKind kind, const SequenceGroup& group) {
  for (std::int64_t sequence = 0; sequence < mask.shape[0]; ++sequence) {
    for (std::int64_t index = 0; index < mask.shape[2]; ++index) {
      std::byte* const row = mask.at(sequence, 0, index);
      for_each_run(kind, group, index, [&](std::int64_t begin, std::int64_t end) {
        std::fill(row + begin, row + end, std::byte{1});
      });
    }
  }
}

void mark_squares(const TensorView& block_mask, std::int64_t keys) {
  for (std::int64_t head = 0; head < block_mask.shape[1]; ++head) {
    for (std::int64_t row = 0; row < block_mask.shape[2]; ++row) {
      for_each_square(keys, head, row, [&](std::int64_t column) {
        *block_mask.at(0, head, row, column) = std::byte{1};
      });
    }
  }
}

}  // namespace measuring
}  // namespace regard
