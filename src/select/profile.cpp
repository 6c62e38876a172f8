// The profile that is in force. profile_text.cpp has the format.
#include "regard/profile.hpp"

#include <cstdlib>
#include <mutex>
#include <utility>

namespace regard {
namespace {

struct Profiles {
  std::mutex mutex;
  std::shared_ptr<const Profile> given;
  std::shared_ptr<const Profile> from_environment;
};

Profiles& profiles() {
  static auto* const state = new Profiles;
  return *state;
}

}  // namespace

Config layer_of(const Config& config) {
  constexpr int kAnyBlockSize = 1;
  Config layer = config;
  if (layer.block_size || layer.use_mla) layer.block_size = kAnyBlockSize;
  if (layer.attn_type == AttnType::encoder_only) layer.attn_type = AttnType::encoder;
  layer.use_mm_prefix = layer.has_mask = layer.has_kv_scale = layer.has_padding = false;
  layer.return_lse = layer.batch_invariant = layer.unaligned = false;
  layer.has_block_mask = layer.has_sequence_alibi = false;
  return layer;
}

void use_profile(std::shared_ptr<const Profile> profile) {
  const std::scoped_lock lock(profiles().mutex);
  profiles().given = std::move(profile);
}

std::shared_ptr<const Profile> profile_in_force() {
  auto& [mutex, given, from_environment] = profiles();
  const char* path = std::getenv("REGARD_PROFILE");
  const std::scoped_lock lock(mutex);
  if (given || path == nullptr || *path == '\0') return given;
  if (!from_environment || from_environment->path != path) from_environment = read_profile(path);
  return from_environment;
}

}  // namespace regard
