// How long a candidate should take. bench/fit_costs.py fits the constants to timings.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gpu/host/guess.hpp"
#include "gpu/schedule/forecast.hpp"
#include "gpu/tile/tile.hpp"
#include "regard/request.hpp"

namespace regard::gpu {

/// Times are in nanoseconds, and those of one block are with its SM full.
struct TileCosts {
  double start;
  double per_item;
  double per_key_tile;
  double alone;    // The share of those two that is left for a block that has the SM to itself.
  double resting;  // The share of a key tile's that is left where the tile has no real rows.
  double per_megabyte;
  // More for each key tile:
  double slow_loads;  // if keys are gathered or widened,
  double per_page;    // or else for each page in it;
  double misaligned;  // for each halving, from 128 bytes, of the alignment of rows.
  // A key tile's arithmetic takes so many times as long:
  double capped;  // under a soft cap,
  double sloped;  // and under ALiBi.
};

using NamedCosts = std::pair<std::string_view, TileCosts>;

struct BackendCosts {
  double tail;      // How much of the longest item is left when the first block runs out of work.
  double planning;  // To decide on splits.
  double joining;
  double joining_apart;    // To launch a kernel for that, needed or not.
  double per_partial_row;  // For the whole device to write and join 128 channels.
  double reread;           // The share of keys that L2 has lost when a second tile wants them.
  double staging;          // To launch the kernel that stages keys.
};

/// A tile, and one way to launch its kernel.
struct Variant {
  std::string name;
  std::size_t kernel;  // In its backend's table.
  Tile tile;
  bool paired;
  TileCosts costs;
};

struct Candidate {
  const Variant* variant;
  bool slow_loads;
  bool split;  // The kernel may split keys, and will if their real lengths call for it.
  std::optional<Cutting> cutting{};  // Forced on `prepare`, if the plan has room for it.

  std::string name() const { return split ? variant->name + "+split" : variant->name; }
};

Paces paces_of(const Config& config, const Candidate& candidate, const BackendCosts& backend,
               int multiprocessors);

/// Those that `prepare` would compare; none if it has no say.
std::vector<Cutting> list_cuttings(const Request& request, const Guess& guess,
                                   const Candidate& candidate, int multiprocessors);

/// A mean over the guesses, which is geometric for all but very short calls.
double estimate(const Request& request, std::span<const Guess> guesses, const Candidate& candidate,
                const BackendCosts& backend, int multiprocessors);

}  // namespace regard::gpu
