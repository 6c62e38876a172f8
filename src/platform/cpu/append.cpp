#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/new_tokens.hpp"
#include "core/scalar.hpp"
#include "platform/cpu/operations.hpp"

namespace regard {
namespace {

/// Element `c` of a head once it has turned, rounded to the dtype that it came in.
double turned(const TensorView& rows, const NewTokens& tokens, const NewToken& token,
              std::int64_t head, std::int64_t c) {
  const auto element = [&](std::int64_t at) {
    return real_at(rows, token.sequence, token.token, head, at);
  };
  const std::int64_t pairs = tokens.cos ? tokens.cos.shape[1] : 0;
  const std::int64_t place = c - tokens.rotary_start;
  if (place < 0 || place >= 2 * pairs) return element(c);
  const std::int64_t pair = tokens.interleaved ? place / 2 : place % pairs;
  const std::int64_t apart = tokens.interleaved ? 1 : pairs;
  const bool second = place / apart % 2 != 0;
  const std::int64_t position =
      tokens.positions ? index_at(tokens.positions, token.sequence, token.token) : token.key;
  const double other = second ? element(c - apart) : -element(c + apart);
  std::array<std::byte, sizeof(double)> rounded{};
  store_real(rounded.data(), rows.dtype,
             element(c) * real_at(tokens.cos, position, pair) +
                 other * real_at(tokens.sin, position, pair));
  return load_real(rounded.data(), rows.dtype);
}

/// Writes a token's heads to `to[i, j]`.
void move_token(const TensorView& rows, const NewTokens& turning, const NewToken& token,
                const KvScale& scale, const TensorView& to, std::int64_t i, std::int64_t j) {
  for (std::int64_t head = 0; head < rows.shape[2]; ++head) {
    const double divisor = scale_at(scale, head);
    for (std::int64_t c = 0; c < rows.shape[3]; ++c)
      store_real(to.at(i, j, head, c), to.dtype, turned(rows, turning, token, head, c) / divisor);
  }
}

void set_lengths(const TensorView& lengths, const TensorView& cached, std::int64_t added) {
  for (std::int64_t sequence = 0; sequence < cached.shape[0]; ++sequence) {
    const std::int64_t length = index_at(cached, sequence) + added;
    if (lengths.dtype == DType::int64) {
      *reinterpret_cast<std::int64_t*>(lengths.at(sequence)) = length;
    } else {
      *reinterpret_cast<std::int32_t*>(lengths.at(sequence)) = static_cast<std::int32_t>(length);
    }
  }
}

}  // namespace

void append_on_cpu(const Batch& batch, const Tensors& tensors, const NewTokens& tokens) {
  std::vector<NewToken> all;
  all.reserve(tensors.q.shape[0] * tensors.q.shape[1]);
  if (tokens.cached) set_lengths(batch.keys.lengths, tokens.cached, batch.queries.tokens);
  for (std::int64_t sequence = 0; sequence < batch.size; ++sequence) {
    for (std::int64_t nth = 0; nth < batch.queries.span(sequence).length; ++nth)
      all.push_back(place_token(batch, tensors.k.shape[1], sequence, nth));
  }
#pragma omp parallel for if (tensors.q.elements() > kParallelElements)
  for (const NewToken& token : all) {
    if (tokens.cos)
      move_token(tensors.q, tokens, token, {}, tokens.q_out, token.sequence, token.token);
    move_token(tokens.k, tokens, token, batch.k_scale, tensors.k, token.block, token.slot);
    if (tokens.v)
      move_token(tokens.v, {}, token, batch.v_scale, tensors.v, token.block, token.slot);
  }
}

}  // namespace regard
