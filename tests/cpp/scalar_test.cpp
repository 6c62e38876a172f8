// Every bit pattern of every small format, and every boundary between two of them.
#include "core/scalar.hpp"

#include <gtest/gtest.h>

#include <array>
#include <ostream>

namespace regard::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Format {
  DType dtype;
  int mantissa_bits;
  int bias;
  unsigned largest_bits;
  double largest;
  bool has_infinity;

  unsigned sign() const { return 1U << (8 * size_of(dtype) - 1); }

  /// By the textbook, as if the format had no infinity or NaN.
  double value_of(unsigned magnitude) const {
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const double fraction = std::ldexp(magnitude % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  double decode(unsigned bits) const {
    std::array<std::byte, sizeof(double)> bytes{};
    store_as(bytes.data(), bits);
    return load_real(bytes.data(), dtype);
  }

  unsigned encode(double value) const {
    std::array<std::byte, sizeof(double)> bytes{};
    store_real(bytes.data(), dtype, value);
    return load_as<std::uint16_t>(bytes.data());
  }

  friend std::ostream& operator<<(std::ostream& stream, const Format& format) {
    return stream << format.dtype;
  }
};

class SmallFloats : public testing::TestWithParam<Format> {};

TEST_P(SmallFloats, FiniteValuesSurviveBothWays) {
  const Format& format = GetParam();
  EXPECT_EQ(format.value_of(format.largest_bits), format.largest);
  for (unsigned bits = 0; bits <= format.largest_bits; ++bits) {
    const double value = format.value_of(bits);
    ASSERT_EQ(format.decode(bits), value) << bits;
    ASSERT_EQ(format.decode(bits | format.sign()), -value) << bits;
    ASSERT_EQ(format.encode(value), bits);
    ASSERT_EQ(format.encode(-value), bits | format.sign());
  }
  EXPECT_TRUE(std::signbit(format.decode(format.sign())));
}

TEST_P(SmallFloats, OtherPatternsAreInfinityOrNan) {
  const Format& format = GetParam();
  unsigned bits = format.largest_bits + 1;
  if (format.has_infinity) {
    EXPECT_EQ(format.decode(bits), kInfinity);
    EXPECT_EQ(format.decode(bits | format.sign()), -kInfinity);
    ++bits;
  }
  for (; bits < format.sign(); ++bits) {
    ASSERT_TRUE(std::isnan(format.decode(bits))) << bits;
    ASSERT_TRUE(std::isnan(format.decode(bits | format.sign()))) << bits;
  }
  EXPECT_TRUE(std::isnan(format.decode(format.encode(std::nan("")))));
}

TEST_P(SmallFloats, RoundToNearestWithTiesToEven) {
  const Format& format = GetParam();
  for (unsigned below = 0; below < format.largest_bits; ++below) {
    const double tie = (format.value_of(below) + format.value_of(below + 1)) / 2;
    ASSERT_EQ(format.encode(std::nextafter(tie, 0)), below);
    ASSERT_EQ(format.encode(tie), below + below % 2);
    ASSERT_EQ(format.encode(std::nextafter(tie, kInfinity)), below + 1);
  }
  EXPECT_EQ(format.encode(std::numeric_limits<double>::denorm_min()), 0U);
}

TEST_P(SmallFloats, OverflowSaturatesInFp8Only) {
  const Format& format = GetParam();
  const double beyond = format.value_of(format.largest_bits + 1);
  const double wanted = is_fp8(format.dtype) ? format.largest : kInfinity;
  const double tie = (format.largest + beyond) / 2;
  EXPECT_EQ(format.encode(std::nextafter(tie, 0)), format.largest_bits);
  for (const double value : {tie, beyond, 1e300, kInfinity}) {
    EXPECT_EQ(format.decode(format.encode(value)), wanted) << value;
    EXPECT_EQ(format.decode(format.encode(-value)), -wanted) << value;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, SmallFloats,
                         testing::Values(Format{DType::float16, 10, 15, 0x7bff, 65504, true},
                                         Format{DType::bfloat16, 7, 127, 0x7f7f, 0x1.fep127, true},
                                         Format{DType::float8_e4m3, 3, 7, 0x7e, 448, false},
                                         Format{DType::float8_e5m2, 2, 15, 0x7b, 57344, true}));

TEST(Scalars, AreReadAndWrittenAtAnyAddress) {
  std::array<std::byte, 16> bytes{};
  for (const DType dtype : {DType::float64, DType::float32, DType::float16}) {
    store_real(&bytes[3], dtype, -1.5);
    EXPECT_EQ(load_real(&bytes[3], dtype), -1.5) << dtype;
  }
  constexpr std::int64_t kWide = -(std::int64_t{1} << 40);
  store_as(&bytes[1], kWide);
  EXPECT_EQ(index_at(TensorView::contiguous(&bytes[1], DType::int64, {1}), 0), kWide);
}

}  // namespace
}  // namespace regard::test
