// What a backend declares, and the one check of a request against it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regard/config.hpp"
#include "regard/tensor.hpp"

namespace regard {

/// Anything beyond plain attention. A backend is refused each one that it does not declare.
enum class Feature : std::uint8_t {
  causal_override,  // A decoder that is not causal, or another type that is.
  value_size,       // A value size other than the head size.
  mla,
  sink,
  sparse,
  mm_prefix,
  window,
  softcap,
  alibi,
  mask,
  kv_scale,
  padding,
  lse,
  batch_invariant,
  unaligned,
  block_mask,
  sequence_alibi,  // Slopes for each sequence. It comes with `alibi`.
};

std::string_view name_of(Feature feature);
Feature parse_feature(std::string_view name);

template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> members) {
    for (const Enum member : members) insert(member);
  }

  static constexpr EnumSet from_bits(std::uint64_t bits) {
    EnumSet set;
    set.bits_ = bits;
    return set;
  }

  /// Bit n stands for the enumerator whose value is n.
  constexpr std::uint64_t bits() const { return bits_; }

  constexpr void insert(Enum member) { bits_ |= bit(member); }
  constexpr bool contains(Enum member) const { return (bits_ & bit(member)) != 0; }

  std::vector<Enum> members() const {
    std::vector<Enum> found;
    for (int index = 0; index < std::numeric_limits<std::uint64_t>::digits; ++index) {
      if (((bits_ >> index) & 1U) != 0) found.push_back(static_cast<Enum>(index));
    }
    return found;
  }

 private:
  static constexpr std::uint64_t bit(Enum member) {
    return std::uint64_t{1} << static_cast<int>(member);
  }

  std::uint64_t bits_ = 0;
};

/// Every feature up to `unaligned`. A backend that declares this was written for those, so later
/// ones are left out, and have to be named.
EnumSet<Feature> all_features();

/// Every feature that this release knows.
EnumSet<Feature> known_features();

EnumSet<Feature> required_features(const Config& config);

/// The multiples of `step` from `least` to `most`, or only the powers of two among them.
struct Sizes {
  static constexpr int kUnbounded = std::numeric_limits<int>::max();

  int step = 1;
  int least = 1;
  int most = 0;
  bool only_powers_of_two = false;

  static constexpr Sizes none() { return {}; }
  static constexpr Sizes any() { return multiples_of(1); }
  static constexpr Sizes exactly(int size) { return {1, size, size}; }
  static constexpr Sizes multiples_of(int step) { return {step, step, kUnbounded}; }
  static constexpr Sizes powers_of_two(int least) { return {1, least, kUnbounded, true}; }
  constexpr Sizes up_to(int limit) const {
    return {step, least, std::min(most, limit), only_powers_of_two};
  }

  constexpr bool contains(int size) const {
    return size >= least && size <= most && size % step == 0 &&
           (!only_powers_of_two || std::has_single_bit(static_cast<unsigned>(size)));
  }

  /// The nearest member on each side of `size`, which may be `size` itself.
  std::optional<int> first_from(int size) const;
  std::optional<int> last_up_to(int size) const;

  bool operator==(const Sizes&) const = default;
};

/// In words: "multiples of 8 up to 128".
std::string to_string(const Sizes& sizes);

/// Opt-in: the default serves plain, unpaged decoder attention on the CPU.
struct Capabilities {
  DeviceType device = DeviceType::cpu;
  Sizes compute_capabilities = Sizes::any();  // Of a GPU: 90 is SM 9.0.
  EnumSet<AttnType> attn_types = {AttnType::decoder};
  EnumSet<DType> dtypes = {DType::float32, DType::float16, DType::bfloat16};
  EnumSet<DType> kv_cache_dtypes = {};  // Beside the queries' own dtype.
  Sizes head_sizes = Sizes::any().up_to(kUsualMaxHeadSize);
  Sizes block_sizes = Sizes::none();
  EnumSet<Feature> features = {};
  /// Unless empty, these take the place of `head_sizes` for latent attention.
  Sizes latent_head_sizes = Sizes::none();
  Sizes latent_value_sizes = Sizes::none();
};

/// The head sizes that an outside backend is taken to serve, given those that it declares.
constexpr Sizes offered_head_sizes(const Sizes& declared) {
  return declared.up_to(declared.most == Sizes::kUnbounded ? kUsualMaxHeadSize : kMaxHeadSize);
}

/// Throws `InvalidArgument` for a declaration that makes no sense, such as a step of 0.
void validate(const Capabilities& capabilities);

/// What a platform knows of its device.
struct DeviceInfo {
  Device device{};
  std::string product{};       // "NVIDIA H100 80GB HBM3"
  int compute_capability = 0;  // 90 for SM 9.0; 0 on a CPU.
  int cores = 0;               // Multiprocessors, or hardware threads.
  bool described = false;      // Named, as "cuda:sm100" is, but not present: for selection only.
};

/// Why a backend was passed over.
struct Reason {
  /// "device", "compute_capability", "attn_type", "dtype", "kv_cache_dtype", "head_size",
  /// "value_size", "block_size", a feature's name, "unavailable", "profile" or "plan_failed".
  std::string code;
  std::string message;  // Names the value asked for and the values offered.

  bool operator==(const Reason&) const = default;
};

/// Every reason why `capabilities` do not cover `config` on `device`; empty if they do.
std::vector<Reason> check(const Capabilities& capabilities, const Config& config,
                          const DeviceInfo& device);

}  // namespace regard
