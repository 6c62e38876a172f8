// The cpu backend against the reference, for builds that have no Python: sanitized, or for Arm.
#include <cmath>
#include <random>

#include "core/scalar.hpp"
#include "measure/accuracy.hpp"
#include "measure/inputs.hpp"
#include "support.hpp"

namespace regard::test {
namespace {

Workload draw_workload(unsigned seed) {
  std::mt19937 random(seed);
  const auto pick = [&]<class Value>(std::initializer_list<Value> values) {
    return values.begin()[random() % values.size()];
  };
  const auto sometimes = [&] { return random() % 4 == 0; };
  const DType dtype = pick({DType::float32, DType::float16, DType::bfloat16});
  const int kv_heads = pick({1, 2});
  const int size = pick({9, 32, 72});
  Workload workload{
      .attn_type = pick({AttnType::decoder, AttnType::encoder}),
      .dtype = dtype,
      .kv_cache_dtype = sometimes() ? pick({DType::float8_e4m3, DType::float8_e5m2}) : dtype,
      .num_heads = kv_heads * pick({1, 3}),
      .num_kv_heads = kv_heads,
      .head_size = size,
      .value_size = pick({size, size, 17}),
      .window = sometimes() ? Window{40, 5} : Window{},
      .softcap = sometimes() ? std::optional(2.0) : std::nullopt,
      .top_k = sometimes() ? std::optional(20) : std::nullopt,
      .block_size = sometimes() ? std::optional(pick({1, 48})) : std::nullopt,
      .has_sink = sometimes(),
      .has_alibi = sometimes(),
  };
  workload.sequences = {{2, 1, pick({5, 1100})}, {1, pick({7, 35}), pick({35, 130})}};
  return workload;
}

std::vector<double> result_of(const Workload& workload, const char* backend) {
  const measuring::InputLayout layout(workload);
  const Buffer memory = platform("cpu").allocate(layout.bytes());
  layout.fill(memory.get());
  auto [tensors, options] = layout.at(memory.get(), {});
  options.backend = backend;
  attention(tensors, options);
  const TensorView& out = tensors.out;
  std::vector<double> values(out.elements());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = load_real(out.at(0) + i * size_of(out.dtype), out.dtype);
  }
  return values;
}

TEST(CpuBackend, MatchesTheReferenceOnDrawnWorkloads) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    const Workload workload = draw_workload(seed);
    const std::vector<double> got = result_of(workload, "cpu");
    const std::vector<double> want = result_of(workload, "reference");
    double error = 0;
    double norm = 0;
    for (std::size_t i = 0; i < want.size(); ++i) {
      error = std::hypot(error, got[i] - want[i]);
      norm = std::hypot(norm, want[i]);
    }
    EXPECT_LT(error / norm, measuring::tolerance(workload.dtype)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace regard::test
