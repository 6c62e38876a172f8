#include "regard/rotary.hpp"

#include <string_view>

#include "core/arguments.hpp"
#include "core/strides.hpp"
#include "core/text.hpp"
#include "regard/platform.hpp"

namespace regard {
namespace {

constexpr int kRaggedRank = 3;
constexpr int kDenseRank = 4;

void check_inputs(const TensorView& q, const TensorView& k) {
  const Argument queries("q", q);
  queries.on(q.device).of(kRealDTypes);
  if (q.rank != kRaggedRank && q.rank != kDenseRank) {
    fail("q has shape ", shape_of(q),
         "; expected [batch, tokens, heads, size] or [tokens, heads, size]");
  }
  TensorView any_heads = q;
  any_heads.shape[q.rank - 2] = Argument::kAny;
  const Argument keys("k", k);
  keys.on(q.device).of({q.dtype}).shaped_as(any_heads, "q's, with any number of heads");
  queries.rows_within_limits();
  keys.rows_within_limits();
}

std::int64_t checked_rotary_size(const Rotation& rotation) {
  const std::int64_t size = rotation.q.shape[rotation.q.rank - 1];
  if (!rotation.rotary_size) {
    if (size % 2 != 0) fail("q has head size ", size, ", which is odd; pass an even rotary_size");
    return size;
  }
  const std::int64_t given = *rotation.rotary_size;
  if (given <= 0 || given > size || given % 2 != 0) {
    fail("rotary_size is ", given, "; it must be even, positive and at most the head size, ", size);
  }
  return given;
}

void check_tables(const Rotation& rotation, std::int64_t rotary_size) {
  const TensorView& q = rotation.q;
  const TensorView& cos = rotation.cos;
  const Argument cosines("cos", cos);
  cosines.on(q.device).of(kRealDTypes);
  const std::int64_t pairs = rotary_size / 2;
  if (cos.rank >= 2 && cos.shape[cos.rank - 1] != pairs) {
    fail("cos has shape ", shape_of(cos), ", but ", rotary_size, " elements of a head make ", pairs,
         " pairs, with one column each; slice a table that holds each angle twice, and pass "
         "rotary_size to turn only part of a head");
  }
  const std::int64_t tokens = q.shape[q.rank - 3];
  if (q.rank == kDenseRank && cos.rank > 2) {
    cosines.shaped({cos.shape[0] == 1 ? 1 : q.shape[0], tokens, pairs}, "[batch, tokens, pairs]");
  } else {
    cosines.shaped({tokens, pairs}, "[tokens, pairs]");
  }
  Argument("sin", rotation.sin).on(q.device).of({cos.dtype}).shaped_as(cos, "cos's shape");
}

bool same_elements(const TensorView& a, const TensorView& b) {
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return a.data == b.data;
}

/// An input, and where its result goes.
struct Side {
  std::string_view name;
  const TensorView& in;
  std::string_view out_name;
  const TensorView& out;
};

void check_output(const Side& side, const Side& other, const Rotation& rotation) {
  Argument(side.out_name, side.out)
      .on(side.in.device)
      .of({side.in.dtype})
      .shaped_as(side.in, "its input's shape");
  const bool in_place = same_elements(side.in, side.out);
  const Argument output(in_place ? side.name : side.out_name, side.out);
  output.writable().apart_from(other.name, other.in);
  output.apart_from("cos", rotation.cos).apart_from("sin", rotation.sin);
  if (!in_place) output.apart_from(side.name, side.in);
}

/// [batch, tokens, pairs], where one row of the batch stands for all.
TensorView batched(const TensorView& table) {
  TensorView wider = with_rank(table, kDenseRank - 1);
  if (wider.shape[0] == 1) wider.strides[0] = 0;
  return wider;
}

}  // namespace

void rotary(const Rotation& rotation, Stream stream) {
  check_inputs(rotation.q, rotation.k);
  const std::int64_t rotary_size = checked_rotary_size(rotation);
  check_tables(rotation, rotary_size);
  const Side queries{"q", rotation.q, "q_out", rotation.q_out};
  const Side keys{"k", rotation.k, "k_out", rotation.k_out};
  check_output(queries, keys, rotation);
  check_output(keys, queries, rotation);
  Argument("k_out", rotation.k_out).apart_from("q_out", rotation.q_out);
  if (rotation.q.elements() == 0 && rotation.k.elements() == 0) return;

  const Rotation checked{
      .q = with_rank(rotation.q, kDenseRank),
      .k = with_rank(rotation.k, kDenseRank),
      .cos = batched(rotation.cos),
      .sin = batched(rotation.sin),
      .q_out = with_rank(rotation.q_out, kDenseRank),
      .k_out = with_rank(rotation.k_out, kDenseRank),
      .interleaved = rotation.interleaved,
      .rotary_size = rotary_size,
  };
  platform(rotation.q.device).rotary(checked, stream);
}

}  // namespace regard
