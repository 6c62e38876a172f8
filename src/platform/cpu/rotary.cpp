#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/parallel.hpp"
#include "core/scalar.hpp"
#include "platform/cpu/operations.hpp"

namespace regard {
namespace {

struct Angle {
  double cos = 0;
  double sin = 0;
};

/// Turns all heads of one token. The dtype is fixed so that no element asks for it.
template <DType kDType>
void turn_token(const TensorView& in, const TensorView& out, std::int64_t batch, std::int64_t token,
                std::span<const Angle> angles, bool interleaved) {
  constexpr std::int64_t kBytes = size_of(kDType);
  const auto pairs = static_cast<std::int64_t>(angles.size());
  const std::int64_t from_step = in.strides[3] * kBytes;
  const std::int64_t to_step = out.strides[3] * kBytes;
  for (std::int64_t head = 0; head < in.shape[2]; ++head) {
    const std::byte* from = in.at(batch, token, head);
    std::byte* to = out.at(batch, token, head);
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      const std::int64_t first = interleaved ? 2 * pair : pair;
      const std::int64_t second = first + (interleaved ? 1 : pairs);
      const double x = load_real(from + first * from_step, kDType);
      const double y = load_real(from + second * from_step, kDType);
      const auto [cos, sin] = angles[pair];
      store_real(to + first * to_step, kDType, x * cos - y * sin);
      store_real(to + second * to_step, kDType, y * cos + x * sin);
    }
    for (std::int64_t c = 2 * pairs; from != to && c < in.shape[3]; ++c) {
      std::memcpy(to + c * to_step, from + c * from_step, kBytes);
    }
  }
}

template <DType kDType>
void turn_all(const Rotation& rotation) {
  const TensorView& q = rotation.q;
  PerThread<Angle> scratch(rotation.cos.shape[2]);
#pragma omp parallel if (q.elements() + rotation.k.elements() > kParallelElements)
  {
    const std::span<Angle> angles = scratch.own();
#pragma omp for collapse(2)
    for (std::int64_t batch = 0; batch < q.shape[0]; ++batch) {
      for (std::int64_t token = 0; token < q.shape[1]; ++token) {
        for (std::int64_t pair = 0; pair < rotation.cos.shape[2]; ++pair) {
          angles[pair] = {real_at(rotation.cos, batch, token, pair),
                          real_at(rotation.sin, batch, token, pair)};
        }
        turn_token<kDType>(q, rotation.q_out, batch, token, angles, rotation.interleaved);
        turn_token<kDType>(rotation.k, rotation.k_out, batch, token, angles, rotation.interleaved);
      }
    }
  }
}

}  // namespace

void rotate_on_cpu(const Rotation& rotation) {
  switch (rotation.q.dtype) {
    case DType::float64:
      return turn_all<DType::float64>(rotation);
    case DType::float16:
      return turn_all<DType::float16>(rotation);
    case DType::bfloat16:
      return turn_all<DType::bfloat16>(rotation);
    default:
      return turn_all<DType::float32>(rotation);
  }
}

}  // namespace regard
