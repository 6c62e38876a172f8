#include "core/strides.hpp"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>

namespace regard::test {
namespace {

using Extents = TensorView::Extents;

class Strides : public testing::Test {
 protected:
  /// Three axes, from `offset` elements past the middle of the memory.
  TensorView view(std::int64_t offset, Extents shape, Extents strides,
                  DType dtype = DType::float16) {
    std::byte* data = memory_.data() + memory_.size() / 2 + offset * size_of(dtype);
    return {.data = data, .dtype = dtype, .rank = 3, .shape = shape, .strides = strides};
  }

  TensorView random_view() {
    const auto draw = [&](int least, int most) {
      return std::uniform_int_distribution(least, most)(engine_);
    };
    constexpr std::array kSteps{-24, -6, -1, 0, 1, 1, 2, 3, 6, 12, 24, 48};
    const auto step = [&] { return kSteps.at(draw(0, kSteps.size() - 1)); };
    const int offset = draw(-20, 20);
    const DType dtype = draw(0, 3) == 0 ? DType::float32 : DType::float16;
    return view(offset, {draw(1, 3), draw(1, 3), draw(1, 3)}, {step(), step(), step()}, dtype);
  }

  static std::set<const std::byte*> bytes_of(const TensorView& tensor) {
    std::set<const std::byte*> bytes;
    const Extents& shape = tensor.shape;
    for (std::int64_t n = 0; n < tensor.elements(); ++n) {
      const std::byte* element =
          tensor.at(n / shape[2] / shape[1], n / shape[2] % shape[1], n % shape[2]);
      for (int byte = 0; byte < size_of(tensor.dtype); ++byte) bytes.insert(element + byte);
    }
    return bytes;
  }

 private:
  alignas(64) std::array<std::byte, 4096> memory_{};
  std::mt19937 engine_{};
};

TEST_F(Strides, FootprintAndRepeatsAgreeWithCounting) {
  for (int trial = 0; trial < 5000; ++trial) {
    const TensorView tensor = random_view();
    const auto bytes = bytes_of(tensor);
    ASSERT_EQ(footprint(tensor).begin, *bytes.begin() - tensor.at(0)) << trial;
    ASSERT_EQ(footprint(tensor).end, *bytes.rbegin() + 1 - tensor.at(0)) << trial;
    const bool repeats = std::ssize(bytes) < tensor.elements() * size_of(tensor.dtype);
    ASSERT_TRUE(!repeats || may_repeat_addresses(tensor)) << trial;
  }
}

TEST_F(Strides, AnOverlapIsNeverMissed) {
  int overlaps = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const TensorView a = random_view();
    const TensorView b = random_view();
    auto shared = bytes_of(b);
    bytes_of(a).merge(shared);  // Leaves behind those that a has too.
    if (shared.empty()) continue;
    ++overlaps;
    ASSERT_TRUE(may_overlap(a, b) && may_overlap(b, a)) << trial;
  }
  EXPECT_GT(overlaps, 1000);
}

TEST_F(Strides, UsualLayoutsAreNotTakenForOverlaps) {
  const Extents shape{4, 2, 8};
  const TensorView packed = view(0, shape, {16, 8, 1});
  EXPECT_FALSE(may_overlap(packed, view(64, shape, {16, 8, 1})));
  EXPECT_TRUE(may_overlap(packed, view(63, shape, {16, 8, 1})));
  EXPECT_FALSE(may_overlap(packed, view(0, {0, 2, 8}, {16, 8, 1})));
  // Fused by token, by head and by channel.
  EXPECT_FALSE(may_overlap(view(0, shape, {48, 8, 1}), view(32, shape, {48, 8, 1})));
  EXPECT_FALSE(may_overlap(view(0, shape, {48, 24, 1}), view(8, shape, {48, 24, 1})));
  EXPECT_FALSE(may_overlap(view(0, shape, {32, 16, 2}), view(1, shape, {32, 16, 2})));

  EXPECT_FALSE(may_repeat_addresses(packed));
  EXPECT_FALSE(may_repeat_addresses(view(0, shape, {8, 32, 1})));
  EXPECT_FALSE(may_repeat_addresses(view(0, shape, {-48, 8, -1})));
  EXPECT_FALSE(may_repeat_addresses(view(0, {4, 1, 8}, {8, 0, 1})));
}

TEST_F(Strides, AlignedRowsAreContiguousFromSixteenByteBoundaries) {
  const Extents shape{4, 2, 8};
  EXPECT_TRUE(has_aligned_rows(view(8, shape, {48, 8, 1})));
  EXPECT_TRUE(has_aligned_rows(view(0, shape, {8, 0, 1})));
  EXPECT_TRUE(has_aligned_rows(view(0, {4, 1, 8}, {8, -3, 1})));
  EXPECT_TRUE(has_aligned_rows(view(1, {0, 2, 8}, {5, 3, 2})));
  EXPECT_FALSE(has_aligned_rows(view(4, shape, {16, 8, 1})));
  EXPECT_FALSE(has_aligned_rows(view(0, shape, {20, 8, 1})));
  EXPECT_FALSE(has_aligned_rows(view(0, shape, {32, 16, 2})));
  EXPECT_FALSE(has_aligned_rows(view(0, shape, {-16, 8, 1})));
}

TEST_F(Strides, AddingAndDroppingAxesKeepsAddresses) {
  const TensorView tensor = view(0, {4, 2, 8}, {48, 8, 1});
  EXPECT_EQ(with_rank(tensor, 4).shape, (Extents{1, 4, 2, 8}));
  EXPECT_EQ(with_rank(tensor, 4).at(5, 3, 1, 7), tensor.at(3, 1, 7));
  EXPECT_FALSE(with_rank({}, 4));
  EXPECT_EQ(without_last_axis(tensor).elements(), 8);
  EXPECT_EQ(without_last_axis(tensor).at(3, 1), tensor.at(3, 1, 0));
}

}  // namespace
}  // namespace regard::test
