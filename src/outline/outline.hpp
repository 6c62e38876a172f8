// A batch's index arrays in the form that outside libraries take: int32, contiguous and in bounds.
// One kernel makes them, so that an adapter adds almost nothing to its library's call.
#pragma once

#include <cstdint>

#include "regard/request.hpp"

namespace regard::outline {

/// What the library is told is a sequence.
enum class Unit : std::uint8_t {
  sequence,
  row,              // Each row of q, where no sequence has more than one query.
  sequence_or_gap,  // The padding between two dense sequences is one too, with no keys.
};

struct Source {
  std::int64_t batch = 0;
  Sequences queries{};
  Sequences keys{};
  TensorView block_table{};
  std::int64_t blocks = 0;
  std::int64_t block_size = 1;
  std::int64_t pitch = 0;  // The tokens from one dense sequence's keys to the next one's.
  Window window{};         // With a causal mask folded in.
  Unit unit = Unit::sequence;
};

/// Contiguous arrays. Keys behind the window are left out, in whole blocks if they are paged.
struct Outline {
  TensorView query_starts{};  // [units + 1]
  TensorView key_starts{};    // [units + 1]
  TensorView key_lengths{};   // [units]
  TensorView block_table{};   // [units, blocks], if paged.
  TensorView blind{};         // Boolean: the rows of q that are padding or see no key.
};

void draw(const Source& source, const Outline& outline, Stream stream);

/// Gives zeros to the blind rows, which libraries leave unwritten or NaN. `out` is a contiguous
/// [rows, channels], whose rows start on 16 bytes.
void clear_blind_rows(const TensorView& out, const TensorView& blind, Stream stream);

}  // namespace regard::outline
