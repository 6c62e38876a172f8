// The products of pair_products.hpp by AMX. Queries, keys and weights are packed as they are there;
// values are also turned over, to [channel][word].
#pragma once

#include "backends/cpu/kernel/amx.hpp"
#include "backends/cpu/kernel/pair_products.hpp"

namespace regard::cpu::REGARD_ISA {

class TileProducts : public PairProducts {
 public:
  /// Whole tiles take in keys of no weight, and 0 × NaN is NaN. So the turned copy has 0 for each
  /// value that is not finite, and `add_values` adds those terms by hand.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a template picks the class.
  void pack_values(const Rows& rows, float* to, std::ptrdiff_t pitch) {
    PairProducts::pack_values(rows, to, pitch);
    const int words = rows.count / kDepth;
    const int whole_words = round_up(words, kSide);
    std::fill(to + words * pitch, to + whole_words * pitch, 0.0F);
    float* const turned = to + kTileWords * pitch;
    transpose(to, pitch, whole_words, rows.size, turned, kTurnedPitch);

    Ints special{};
    for (int channel = 0; channel < round_up(rows.size, kSide); ++channel) {
      for (int word = 0; word < kTurnedPitch; word += kLanes) {
        float* const address = turned + channel * kTurnedPitch + word;
        const Words pairs = word < whole_words ? load<Words>(address) : Words{};
        const Ints bad = (((pairs & kLowExponent) == kLowExponent) & 0xffff) |
                         (((pairs & kHighExponent) == kHighExponent) & ~0xffff);
        store(address, pairs & ~bits_as<Words>(bad));
        special |= bad;
      }
    }
    has_special_ = any(special);
  }

  template <int kWidth>
  static void score(const PanelKeys& panel, float scale, float* scores, Prefetcher& prefetcher) {
    constexpr int kRows = kWidth * kLanes;
    for (int key = 0; key < panel.count; key += 2 * kSide) {
      prefetcher.step(2 * kSide / kBlockLines);
      multiply<kWidth>(panel.keys + key * panel.pitch, panel.pitch, panel.count - key,
                       panel.queries, panel.words, scores + key * kRows);
    }
    for (int i = 0; i < panel.count * kRows; i += kLanes)
      store(scores + i, load(scores + i) * scale);
  }

  template <int kWidth>
  void add_values(const PanelValues& panel, float* weights, const Floats* rescale, float* sums,
                  Prefetcher& prefetcher) const {
    constexpr int kRows = kWidth * kLanes;
    const int words = panel.count / kDepth;
    std::fill(weights + words * kRows, weights + round_up(words, kSide) * kRows, 0.0F);
    const float* const turned = panel.values + kTileWords * panel.pitch + panel.first / kDepth;
    alignas(kCacheLine) float block[2 * kSide * kRows];
    for (int channel = 0; channel < panel.size; channel += 2 * kSide) {
      prefetcher.step(2 * kSide / kBlockLines);
      const int lines = std::min(2 * kSide, panel.size - channel);
      multiply<kWidth>(turned + channel * kTurnedPitch, kTurnedPitch, lines, weights, words, block);
      for (int i = 0; i < lines * kWidth; ++i) {
        float* const sum = sums + channel * kRows + i * kLanes;
        store(sum, multiply_add(load(sum), rescale[i % kWidth], load(block + i * kLanes)));
      }
    }
    if (has_special_) add_special_values(panel, weights, kRows, sums);
  }

 private:
  static constexpr int kSide = amx::kSide;
  static constexpr int kTileWords = kTileKeys / kDepth;
  static constexpr int kTurnedPitch = kTileWords + kSide;  // A panel may start at any word.
  static constexpr std::uint32_t kLowExponent = 0x7f80;
  static constexpr std::uint32_t kHighExponent = kLowExponent << 16;
  static_assert(kSide == kLanes && kTileWords + kTurnedPitch <= kValueLines);

  /// result = a × panel, for one or two tiles of `a`'s lines, and in whole tiles of steps.
  /// Tiles 0 to 3 hold the result, 4 and 5 `a`, and 6 and 7 the panel.
  template <int kWidth>
  static void multiply(const float* a, std::ptrdiff_t pitch, int lines, const float* panel,
                       int steps, float* result) {
    constexpr int kRows = kWidth * kLanes;
    constexpr bool kWide = kWidth == 2;
    const bool tall = lines > kSide;
    amx::clear<0>();
    amx::clear<1>();
    amx::clear<2>();
    amx::clear<3>();
    for (int step = 0; step < steps; step += kSide) {
      amx::load<4>(a + step, pitch);
      amx::load<6>(panel + step * kRows, kRows);
      amx::accumulate<0, 4, 6>();
      if constexpr (kWide) {
        amx::load<7>(panel + step * kRows + kSide, kRows);
        amx::accumulate<1, 4, 7>();
      }
      if (!tall) continue;
      amx::load<5>(a + kSide * pitch + step, pitch);
      amx::accumulate<2, 5, 6>();
      if constexpr (kWide) amx::accumulate<3, 5, 7>();
    }
    amx::store<0>(result, kRows);
    if constexpr (kWide) amx::store<1>(result + kSide, kRows);
    if (!tall) return;
    amx::store<2>(result + kSide * kRows, kRows);
    if constexpr (kWide) amx::store<3>(result + kSide * kRows + kSide, kRows);
  }

  static float half_of(const float* word, int half) {
    const auto bits = load<std::uint32_t>(word);
    return bits_as<float>(half == 0 ? bits << 16 : bits & 0xffff0000U);
  }

  [[gnu::noinline]] static void add_special_values(const PanelValues& panel, const float* weights,
                                                   int rows, float* sums) {
    for (int key = 0; key < panel.count; ++key) {
      const float* const values = panel.values + (panel.first + key) / kDepth * panel.pitch;
      for (int channel = 0; channel < panel.size; ++channel) {
        const float value = half_of(values + channel, key % kDepth);
        if (std::isfinite(value)) continue;
        for (int row = 0; row < rows; ++row) {
          const float weight = half_of(weights + key / kDepth * rows + row, key % kDepth);
          if (weight != 0) sums[channel * rows + row] += value;
        }
      }
    }
  }

  bool has_special_ = false;
};

}  // namespace regard::cpu::REGARD_ISA
