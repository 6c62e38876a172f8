// The first half of a step. A thread moves two words of one head of one token. The attention kernel
// that follows sets itself up meanwhile.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/integers.hpp"
#include "gpu/attention/pages.cuh"
#include "gpu/host/runtime.hpp"
#include "platform/cuda/angles.cuh"
#include "platform/cuda/operations.hpp"

namespace regard::gpu {
namespace {

constexpr int kThreads = 256;

/// Queries, keys or values, and where they go.
struct Side {
  Array rows;
  Array to;
  Scale scale;
  bool verbatim;
  int size;
  int pairs;   // That turn.
  int pieces;  // In a head: those that turn, and then the rest.
  int tasks;   // For all heads of a token; 0 if it stays where it is.
};

struct Params {
  Side sides[3];
  BatchSpans batch;
  Pages pages;
  Array cos;
  Array sin;
  Array positions;
  Array cached;
  Array lengths;
  std::int64_t table_rows;
  std::int64_t tokens;
  int rotary_start;
  bool interleaved;
};

struct Token {
  int sequence;
  int token;
  int query;  // Within its sequence; negative for padding.
  int queries;
};

/// Called by a warp, whose lanes search the offsets together.
__device__ Token find_token(const BatchSpans& batch, std::int64_t flat) {
  const Sequences& side = batch.queries;
  Token found{static_cast<int>(flat / side.tokens), static_cast<int>(flat % side.tokens)};
  for (int count = side.offsets.data == nullptr ? 1 : batch.size; count > 1;) {
    const int step = ceil_div(count, kWarpSize);
    const int ahead = lane_index() * step;
    const bool begun =
        ahead < count && side.offsets.clamped(found.sequence + ahead, side.tokens) <= found.token;
    const int skipped = warp_max(begun ? ahead : 0);
    found.sequence += skipped;
    count = min(step, count - skipped);
  }
  const Span span = side.span(found.sequence);
  found.query = found.token - span.start < span.length ? found.token - span.start : -1;
  found.queries = span.length;
  return found;
}

/// A length that is too long is not cut to fit, which would put new keys over cached ones.
__device__ std::int64_t key_of(const Params& params, const Token& token) {
  const Array& counts = params.cached ? params.cached : params.lengths;
  const std::int64_t count =
      counts ? min(max(counts.index(counts.at(token.sequence)), -std::int64_t{kMaxTokens}),
                   2 * std::int64_t{kMaxTokens})
             : params.batch.keys.span(token.sequence).length;
  return count - (params.cached ? 0 : token.queries) + token.query;
}

/// Where the token's first head goes; null for a key that has no place.
__device__ std::byte* destination(const Params& params, int which, const Token& token,
                                  std::int64_t key) {
  const Array& to = params.sides[which].to;
  if (which == 0) return to.at(token.sequence, token.token);
  const Sequences& keys = params.batch.keys;
  const int start = (keys.offsets.data != nullptr ? keys.offsets : keys.starts)
                        .clamped(token.sequence, keys.tokens);
  if (key < 0 || key >= keys.tokens - start) return nullptr;
  const Pages& pages = params.pages;
  const KeyPlace place = pages.locate(pages.table.at(token.sequence), static_cast<int>(key));
  return const_cast<std::byte*>(pages.row(place, to, pages.base(to, token.sequence, start, 0)));
}

template <class T, int kWidth>
__device__ void store(const Side& side, std::byte* head, int column, Word<T, kWidth> word,
                      float divisor) {
  std::byte* to = head + column * side.to.strides[3];
  if (side.verbatim) {
    word_at<Word<T, kWidth>>(to) = word;
    return;
  }
  T elements[kWidth];
  memcpy(elements, &word, sizeof word);
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    side.to.store(to + i * side.to.strides[3], to_float(elements[i]) / divisor);
}

template <class T, int kWidth>
__device__ void move(const Params& params, int which, const Token& token, int task) {
  const Side& side = params.sides[which];
  const int head = task / side.pieces;
  const int pair = task % side.pieces * kWidth;
  const bool turns = pair < side.pairs;
  int columns[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int rest = 2 * (pair - side.pairs) + n * kWidth;
    columns[n] = !turns               ? rest + (rest < params.rotary_start ? 0 : 2 * side.pairs)
                 : params.interleaved ? params.rotary_start + 2 * pair + n * kWidth
                                      : params.rotary_start + pair + n * side.pairs;
  }
  Word<T, kWidth> words[2] = {};
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if (columns[n] < side.size)
      words[n] =
          word_at<Word<T, kWidth>>(side.rows.at(token.sequence, token.token, head, columns[n]));
  }
  const std::int64_t key = key_of(params, token);
  std::byte* to = destination(params, which, token, key);
  if (turns) {
    const Array& positions = params.positions;
    const std::int64_t row =
        positions ? positions.index(positions.at(token.sequence, token.token)) : key;
    Angles<T, kWidth> angles;
    if (row >= 0 && row < params.table_rows) {
      angles.read(params.cos, params.cos.at(row, pair), params.sin, params.sin.at(row, pair), 1);
    } else {  // Any row in its place would give a result that looks right.
      for (int i = 0; i < kWidth; ++i) angles.cos[i] = angles.sin[i] = NAN;
    }
    angles.turn(words, params.interleaved);
  }
  if (to == nullptr) return;
  const float divisor = side.scale.of_head(head);
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if (columns[n] < side.size)
      store<T, kWidth>(side, to + head * side.to.strides[2], columns[n], words[n], divisor);
  }
}

__device__ void set_length(const Params& params, const Token& token) {
  const std::int64_t length = key_of(params, token) + token.queries;
  std::byte* to = params.lengths.at(token.sequence);
  if (params.lengths.dtype == DType::int64) {
    word_at<std::int64_t>(to) = length;
  } else {
    word_at<int>(to) = static_cast<int>(min(length, std::int64_t{kMaxTokens}));
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ Params params) {
  admit_later_grids();
  wait_for_earlier_grids();
  const int first = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  for (std::int64_t flat = blockIdx.x; flat < params.tokens; flat += gridDim.x) {
    const Token token = find_token(params.batch, flat);
    if (token.query < 0) continue;
    for (int task = first, which = 0; which < 3;) {
      if (task < params.sides[which].tasks) {
        move<T, kWidth>(params, which, token, task);
        task += static_cast<int>(gridDim.y * kThreads);
      } else {
        task -= params.sides[which++].tasks;
      }
    }
    if (params.cached && token.query == 0 && first == 0) set_length(params, token);
    __syncwarp();
  }
}

Side make_side(const TensorView& rows, const TensorView& to, const KvScale& scale,
               std::int64_t pairs, int width) {
  if (!rows || !to) return {};
  const auto size = static_cast<int>(rows.shape[3]);
  const auto pieces = static_cast<int>(pairs / width + divide_up(size - 2 * pairs, 2 * width));
  return {Array::of(rows),
          Array::of(to),
          Scale::of(scale),
          rows.dtype == to.dtype && scale.is_identity(),
          size,
          static_cast<int>(pairs),
          pieces,
          pieces * static_cast<int>(rows.shape[2])};
}

template <class T>
void launch(const Batch& batch, const Tensors& tensors, const NewTokens& tokens,
            cudaStream_t stream) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  const std::int64_t pairs = tokens.cos ? tokens.cos.shape[1] : 0;
  const bool vectors =
      std::ranges::all_of(
          std::array{&tensors.q, &tensors.k, &tensors.v, &tokens.k, &tokens.v, &tokens.q_out},
          [](const TensorView* view) {
            return has_vector_rows(*view) && view->shape[3] % kWidth == 0;
          }) &&
      pairs % kWidth == 0 && tokens.rotary_start % kWidth == 0;
  const int width = vectors ? kWidth : 1;
  const Params params{
      .sides = {make_side(tensors.q, tokens.q_out, {}, pairs, width),
                make_side(tokens.k, tensors.k, batch.k_scale, pairs, width),
                make_side(tokens.v, tensors.v, batch.v_scale, 0, width)},
      .batch = BatchSpans::of(batch),
      .pages = Pages::of(batch, tensors.k),
      .cos = Array::of(tokens.cos),
      .sin = Array::of(tokens.sin),
      .positions = Array::of(tokens.positions),
      .cached = Array::of(tokens.cached),
      .lengths = Array::of(batch.keys.lengths),
      .table_rows = tokens.cos.shape[0],
      .tokens = tensors.q.shape[0] * tensors.q.shape[1],
      .rotary_start = static_cast<int>(tokens.rotary_start),
      .interleaved = tokens.interleaved,
  };
  std::int64_t tasks = 0;
  for (const Side& side : params.sides) tasks += side.tasks;
  const Kernel kernel{vectors ? reinterpret_cast<const void*>(append_kernel<T, kWidth>)
                              : reinterpret_cast<const void*>(append_kernel<T, 1>),
                      kThreads};
  launch_kernel(kernel, params,
                {grid_size(params.tokens, divide_up(tasks, kThreads)), stream, can_overlap(kernel)},
                "launching the kernel that stores new tokens");
}

}  // namespace

void launch_append(const Batch& batch, const Tensors& tensors, const NewTokens& tokens,
                   cudaStream_t stream) {
  if (batch.size == 0) return;
  switch (tensors.q.dtype) {
    case DType::float64:
      return launch<double>(batch, tensors, tokens, stream);
    case DType::float16:
      return launch<__half>(batch, tensors, tokens, stream);
    case DType::bfloat16:
      return launch<__nv_bfloat16>(batch, tensors, tokens, stream);
    default:
      return launch<float>(batch, tensors, tokens, stream);
  }
}

}  // namespace regard::gpu
