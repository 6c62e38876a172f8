// The two matrix products of the tiled kernel, on packed operands.
//
// A panel's rows lie across the lanes, so both products have one form: each word of a tile is
// broadcast against a line of the panel.
//
//   scores[key][row]   = sum over channels of  keys[key][channel]   × queries[channel][row]
//   sums[channel][row] = sum over keys of      values[key][channel] × weights[key][row]
//
// Keys and values are never transposed, and no head size is padded.
#pragma once

#include "backends/cpu/kernel/rows.hpp"

namespace regard::cpu::REGARD_ISA {

/// Lines of the result that stay in registers, at two vectors a line.
inline constexpr int kBlockLines = kRegisters == 32 ? 8 : 6;

/// The broadcast operand: word `step` of line `line`.
struct Operand {
  const float* data;
  std::ptrdiff_t line_pitch;
  std::ptrdiff_t step_pitch;
};

template <class Products, bool kSkipUnweighted, int kLines, int kWidth>
[[gnu::always_inline]] inline void multiply_block(Operand tile, const float* panel, int steps,
                                                  Floats (&block)[kLines][kWidth]) {
  REGARD_UNROLL
  for (int i = 0; i < kLines * kWidth; ++i) block[i / kWidth][i % kWidth] = Floats{};
  const float* words = tile.data;
  const float* const end = panel + steps * kWidth * kLanes;
  REGARD_PRAGMA(GCC unroll 2)
  do {
    Floats line[kWidth];
    REGARD_UNROLL
    for (int w = 0; w < kWidth; ++w) line[w] = load(panel + w * kLanes);
    REGARD_UNROLL
    for (int i = 0; i < kLines; ++i) {
      const auto word = bits_as<Floats>(load<std::uint32_t>(words + i * tile.line_pitch) + Words{});
      REGARD_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        const Floats factor = kSkipUnweighted ? Products::where_weighted(word, line[w]) : word;
        block[i][w] = Products::accumulate(block[i][w], factor, line[w]);
      }
    }
    words += tile.step_pitch;
    panel += kWidth * kLanes;
  } while (panel != end);
}

/// scores = keys × queries × scale
template <class Products, int kWidth, int kLines>
[[gnu::noinline]] void score_block(const float* keys, std::ptrdiff_t pitch, const float* queries,
                                   int steps, float scale, float* scores) {
  Floats block[kLines][kWidth];
  multiply_block<Products, false>({keys, pitch, 1}, queries, steps, block);
  REGARD_UNROLL
  for (int i = 0; i < kLines * kWidth; ++i) {
    store(scores + i * kLanes, block[i / kWidth][i % kWidth] * scale);
  }
}

/// sums = sums × rescale + values × weights. A tile is summed apart first, which keeps long sums
/// accurate. A hidden key's weight is 0, but 0 × NaN is NaN: so if `hides_keys` and a NaN appears,
/// the block is done again without the terms of no weight.
template <class Products, int kWidth, int kLines, bool kSkipUnweighted = false>
[[gnu::noinline]] void value_block(const float* values, std::ptrdiff_t pitch, const float* weights,
                                   int steps, const Floats* rescale, bool hides_keys, float* sums) {
  Floats block[kLines][kWidth];
  multiply_block<Products, kSkipUnweighted>({values, 1, pitch}, weights, steps, block);
  if (!kSkipUnweighted && hides_keys) {
    Floats probe{};
    REGARD_UNROLL
    for (int i = 0; i < kLines * kWidth; ++i) probe += block[i / kWidth][i % kWidth];
    if (any(is_nan(probe))) {
      return value_block<Products, kWidth, kLines, true>(values, pitch, weights, steps, rescale,
                                                         hides_keys, sums);
    }
  }
  REGARD_UNROLL
  for (int i = 0; i < kLines * kWidth; ++i) {
    float* sum = sums + i * kLanes;
    store(sum, multiply_add(load(sum), rescale[i % kWidth], block[i / kWidth][i % kWidth]));
  }
}

/// What a panel needs for its scores on `count` packed keys, of `words` words each.
struct PanelKeys {
  const float* keys;
  std::ptrdiff_t pitch;
  int count;
  const float* queries;
  int words;
};

/// The keys from `first` on, of a tile's packed values, that a panel has weights for.
struct PanelValues {
  const float* values;
  std::ptrdiff_t pitch;
  int first;
  int count;
  int size;
  bool hides_keys;
};

/// Both products for a panel `kWidth` vectors wide, a block of registers at a time.
template <class Products>
struct InRegisters {  // NOLINT(bugprone-crtp-constructor-accessibility): it has no state.
  template <int kWidth>
  static void score(const PanelKeys& panel, float scale, float* scores, Prefetcher& prefetcher) {
    for_each_block<kBlockLines>(panel.count, [&](auto lines, int key) {
      prefetcher.step();
      score_block<Products, kWidth, lines()>(panel.keys + key * panel.pitch, panel.pitch,
                                             panel.queries, panel.words, scale,
                                             scores + key * kWidth * kLanes);
    });
  }

  template <int kWidth>
  static void add_values(const PanelValues& panel, const float* weights, const Floats* rescale,
                         float* sums, Prefetcher& prefetcher) {
    const float* const values = panel.values + panel.first / Products::kDepth * panel.pitch;
    for_each_block<kBlockLines>(panel.size, [&](auto lines, int channel) {
      prefetcher.step();
      value_block<Products, kWidth, lines()>(values + channel, panel.pitch, weights,
                                             panel.count / Products::kDepth, rescale,
                                             panel.hides_keys, sums + channel * kWidth * kLanes);
    });
  }
};

/// Products of float32 words. Another instruction supplies these members for its own packing.
struct FloatProducts : InRegisters<FloatProducts> {
  /// Terms of a sum that one 32-bit word holds.
  static constexpr int kDepth = 1;

  static bool serves(const Config& /*config*/) { return true; }

  /// Packs queries or keys as `[row][word]`.
  static void pack_rows(const Rows& rows, int first, int count, float* to, std::ptrdiff_t pitch) {
    read_rows(rows, first, count, to, pitch);
  }

  /// Packs values as `[word][channel]`.
  static void pack_values(const Rows& rows, float* to, std::ptrdiff_t pitch) {
    read_rows(rows, 0, rows.count, to, pitch);
  }

  /// Packs `weights[key][row]` in place.
  static void pack_weights(float* /*weights*/, int /*keys*/, int /*rows*/) {}

  static Floats accumulate(Floats sum, Floats a, Floats b) { return multiply_add(a, b, sum); }

  /// `a`, with zero for each term whose weight is zero.
  static Floats where_weighted(Floats a, Floats weights) { return weights == 0 ? Floats{} : a; }
};

}  // namespace regard::cpu::REGARD_ISA
