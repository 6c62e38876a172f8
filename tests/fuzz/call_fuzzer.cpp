// Any call is refused with `InvalidArgument`, or runs within its arrays. Each array has exactly the
// memory that its view describes, and is mostly of the right shape, so that calls get far.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "core/strides.hpp"
#include "regard/regard.hpp"

namespace regard {
namespace {

using Shape = std::vector<std::int64_t>;

class Draw {
 public:
  explicit Draw(std::span<const std::uint8_t> bytes) : bytes_(bytes) {}

  int below(int count) {
    if (bytes_.empty()) return 0;
    const int byte = bytes_.front();
    bytes_ = bytes_.subspan(1);
    return byte % count;
  }

  bool rarely() { return below(32) == 31; }
  bool sometimes() { return below(4) == 3; }

  /// Mostly small; else any bits.
  std::int64_t integer() {
    if (!rarely()) return below(24) - (rarely() ? 2 : 0);
    std::uint64_t bits = 0;
    for (int i = 0; i < 8; ++i) bits = bits << 8 | below(256);
    return static_cast<std::int64_t>(bits);
  }

  double real() { return rarely() ? std::bit_cast<double>(integer()) : below(16) / 4.0; }

  TensorView array(DType dtype, Shape shape) {
    if (rarely()) dtype = static_cast<DType>(below(static_cast<int>(DType::boolean) + 1));
    if (rarely()) shape.resize(below(TensorView::kMaxRank + 1), 1);
    TensorView view{.dtype = dtype, .rank = static_cast<int>(shape.size())};
    for (int axis = 0; axis < view.rank; ++axis)
      view.shape[axis] = rarely() ? below(5) : shape[axis];
    view = view.contiguous_at(nullptr);
    for (int axis = 0; axis < view.rank; ++axis) {
      if (rarely()) view.strides[axis] *= below(5) - 2;
    }
    const auto [begin, end] = footprint(view);
    std::vector<std::byte>& memory = memory_.emplace_back(std::max<std::int64_t>(end - begin, 1));
    view.data = memory.data() - begin;
    const std::size_t size = size_of(dtype);
    const bool indices = dtype == DType::int32 || dtype == DType::int64;
    for (std::size_t at = 0; at + size <= memory.size() && (indices || at < 16); at += size) {
      const std::int64_t value = integer();
      std::memcpy(&memory[at], &value, size);
    }
    return view;
  }

  TensorView indices(const Shape& shape) {
    return array(sometimes() ? DType::int64 : DType::int32, shape);
  }

 private:
  std::span<const std::uint8_t> bytes_;
  std::vector<std::vector<std::byte>> memory_;
};

Options draw_options(Draw& draw, std::int64_t batch, const Shape& q, bool paged) {
  const bool dense = q.size() == 4;
  const std::int64_t heads = q[q.size() - 2];
  const auto maybe = [&](bool fits, const Shape& shape) {
    return (fits ? draw.sometimes() : draw.rarely()) ? draw.indices(shape) : TensorView{};
  };
  const auto reals = [&](const Shape& shape) {
    return draw.sometimes() ? draw.array(DType::float32, shape) : TensorView{};
  };
  Options options{
      .cu_seqlens_q = maybe(!dense, {batch + 1}),
      .cu_seqlens_k = maybe(!dense && !paged, {batch + 1}),
      .seq_lens = paged ? draw.indices({batch}) : maybe(dense, {batch}),
      .seq_lens_q = maybe(dense, {batch}),
      .seq_starts = maybe(dense && !paged, {batch}),
      .seq_starts_q = maybe(dense, {batch}),
      .block_table = paged ? draw.indices({batch, draw.below(4)}) : TensorView{},
      .causal = draw.sometimes(),
      .alibi_slopes = draw.sometimes() ? reals({batch, heads}) : reals({heads}),
      .sinks = reals({heads}),
      .mask = reals({1, draw.below(24)}),
      .prefix_ranges = maybe(true, {batch, draw.below(3), 2}),
      .indices = maybe(true, {dense ? batch * q[1] : q[0], draw.below(4)}),
      .backend = draw.sometimes() ? "reference" : "cpu",
      .return_lse = draw.sometimes(),
  };
  if (draw.sometimes()) options.window = {draw.integer(), draw.integer()};
  if (draw.sometimes()) {
    options.block_mask = draw.array(DType::boolean, {1 + draw.below(3), 1 + draw.below(3)});
    options.block_mask_size = {draw.below(24), draw.integer()};
  }
  if (draw.sometimes()) options.scale = draw.real();
  if (draw.sometimes()) options.softcap = draw.real();
  if (draw.sometimes()) options.k_scale = {draw.real(), reals({1})};
  if (draw.sometimes()) options.max_seqlen_q = draw.integer();
  if (draw.sometimes()) options.max_seqlen_k = draw.integer();
  return options;
}

NewTokens draw_new_tokens(Draw& draw, DType dtype, const Shape& q, std::int64_t kv_heads) {
  Shape rows = q;
  rows[q.size() - 2] = kv_heads;
  NewTokens tokens{.k = draw.array(dtype, rows), .v = draw.array(dtype, rows)};
  if (draw.sometimes()) tokens.cached = draw.indices({q[0]});
  if (draw.sometimes()) return tokens;
  const Shape tables{draw.below(40), 1 + draw.below(4)};
  tokens.cos = draw.array(DType::float32, tables);
  tokens.sin = draw.array(DType::float32, tables);
  tokens.q_out = draw.array(dtype, q);
  tokens.interleaved = draw.sometimes();
  if (draw.sometimes()) tokens.positions = draw.indices({q.begin(), q.end() - 2});
  if (draw.sometimes()) tokens.rotary_start = draw.integer();
  return tokens;
}

/// Prepares, follows, steps and runs in any order, while the lengths change unannounced.
void serve(Draw& draw, const Tensors& tensors, const Options& options, const NewTokens& tokens) {
  const std::array plans{plan(tensors, options), plan(tensors, options)};
  for (int turns = 1 + draw.below(6); turns > 0; --turns) {
    const int which = draw.below(2);
    Plan& own = *plans[which];
    std::vector<std::byte> workspace(own.least_workspace_bytes());
    const Execution execution{nullptr, workspace.data(), workspace.size()};
    switch (draw.below(5)) {
      case 4:
        own.follow(*plans[1 - which]);
        break;
      case 3:
        own.prepare();
        break;
      case 2:
        if (options.seq_lens && options.seq_lens.elements() != 0)
          *static_cast<std::uint8_t*>(options.seq_lens.data) = draw.below(256);
        break;
      case 1:
        own.run(tensors, execution);
        break;
      default:
        own.step(tensors, tokens, execution);
    }
  }
}

void attend(Draw& draw, DType dtype, std::int64_t size) {
  const std::int64_t batch = 1 + draw.below(3);
  const bool paged = draw.sometimes();
  Shape q{draw.below(20), 1 + draw.below(4), size};
  Shape k{draw.below(24), draw.sometimes() ? q[1] : 1, size};
  if (draw.sometimes()) q.insert(q.begin(), batch);
  if (paged || q.size() == 4) k.insert(k.begin(), paged ? draw.below(6) : batch);
  const DType stored = draw.sometimes() ? DType::float8_e4m3 : dtype;
  Tensors tensors{draw.array(dtype, q), draw.array(stored, k), draw.array(stored, k),
                  draw.array(dtype, q)};
  const Options options = draw_options(draw, batch, q, paged);
  if (options.return_lse) tensors.lse = draw.array(DType::float32, {q.begin(), q.end() - 1});
  if (!draw.sometimes()) return attention(tensors, options);
  serve(draw, tensors, options, draw_new_tokens(draw, dtype, q, k[k.size() - 2]));
}

void call(Draw& draw) {
  const auto dtype = static_cast<DType>(1 + draw.below(3));
  const std::int64_t size = 1 + draw.below(20);
  const std::int64_t tokens = draw.below(6);
  const auto rows = [&] { return draw.array(dtype, {tokens, 2, size}); };
  const auto cache = [&] { return draw.array(dtype, {3, 4, 2, size}); };
  const auto angles = [&] { return draw.array(DType::float32, {tokens, size / 2}); };
  const auto part = [&] { return Partial{rows(), draw.array(DType::float32, {tokens, 2})}; };
  switch (draw.below(8)) {
    case 7:
      return write_kv({rows(), rows(), cache(), cache(), draw.indices({tokens}), {draw.real()}});
    case 6:
      return merge({{part(), part()}, part()});
    case 5:
      return rotary({rows(), rows(), angles(), angles(), rows(), rows(), draw.sometimes(),
                     draw.sometimes() ? std::optional(draw.integer()) : std::nullopt});
    default:
      return attend(draw, dtype, size);
  }
}

}  // namespace
}  // namespace regard

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  regard::Draw draw({data, size});
  try {
    regard::call(draw);
  } catch (const regard::InvalidArgument&) {
    return 0;
  }
  return 0;
}
