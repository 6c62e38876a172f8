// Encoder attention over three packed sequences: planned once, run for each layer, and compared
// with the reference backend.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <random>
#include <regard/regard.hpp>
#include <vector>

namespace {

using regard::DType;
using regard::TensorView;

constexpr std::int64_t kTokens = 200;
constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kHeadSize = 72;
constexpr std::int64_t kElements = kTokens * kHeads * kHeadSize;
constexpr int kLayers = 3;
constexpr double kTolerance = 1e-5;

TensorView rows(const float* data) {
  return TensorView::contiguous(data, DType::float32, {kTokens, kHeads, kHeadSize});
}

/// Part 0, 1 or 2 of a fused [tokens, 3, heads, size] projection, viewed in place.
TensorView fused_part(const std::vector<float>& projection, int part) {
  TensorView view = rows(projection.data() + part * kHeads * kHeadSize);
  view.strides[0] *= 3;
  return view;
}

double relative_error(const std::vector<float>& got, const std::vector<float>& wanted) {
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    difference += std::pow(got[i] - wanted[i], 2);
    norm += std::pow(wanted[i], 2);
  }
  return std::sqrt(difference / norm);
}

bool run_layers() {
  const std::vector<std::int32_t> offsets{0, 130, 137, kTokens};
  std::vector<float> projection(3 * kElements);
  std::vector<float> out(kElements);
  std::vector<float> expected(kElements);

  const regard::Tensors tensors{.q = fused_part(projection, 0),
                                .k = fused_part(projection, 1),
                                .v = fused_part(projection, 2),
                                .out = rows(out.data())};
  const regard::Options options{
      .cu_seqlens_q = TensorView::contiguous(offsets.data(), DType::int32, {std::ssize(offsets)}),
      .attn_type = regard::AttnType::encoder_only};

  const auto plan = regard::plan(tensors, options);
  const regard::Buffer workspace = regard::platform("cpu").allocate(plan->workspace_bytes());
  std::cout << to_string(plan->selection()) << '\n';

  regard::Tensors check_tensors = tensors;
  check_tensors.out = rows(expected.data());
  regard::Options check_options = options;
  check_options.backend = "reference";

  std::mt19937 engine(std::random_device{}());
  std::normal_distribution<float> normal;
  bool right = true;
  for (int layer = 0; layer < kLayers; ++layer) {
    std::ranges::generate(projection, [&] { return normal(engine); });
    plan->run(tensors, {.workspace = workspace.get(), .workspace_bytes = plan->workspace_bytes()});

    regard::attention(check_tensors, check_options);
    const double error = relative_error(out, expected);
    std::cout << "layer " << layer << ": relative error " << error << '\n';
    right = right && error < kTolerance;
  }
  return right;
}

}  // namespace

int main() {
  try {
    return run_layers() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
