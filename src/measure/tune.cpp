#include "regard/tune.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/text.hpp"
#include "measure/inputs.hpp"
#include "measure/workload.hpp"
#include "regard/backend.hpp"
#include "regard/version.hpp"

namespace regard {
namespace {

struct NamedBatch {
  std::string name;
  SequenceGroup sequences;
};

/// Enough sequences to outgrow a processor's caches, but not a small machine's memory.
SequenceGroup one_query_each(const Config& config, std::int64_t keys) {
  constexpr std::int64_t kCacheBytes = std::int64_t{256} << 20;
  constexpr std::int64_t kMostSequences = 64;
  const std::int64_t bytes = keys * config.num_kv_heads * (config.head_size + config.value_size) *
                             size_of(config.kv_cache_dtype);
  return {std::clamp<std::int64_t>(kCacheBytes / bytes, 1, kMostSequences), 1, keys};
}

std::vector<NamedBatch> batches_for(const Config& config) {
  validate(config);
  if (config.vision) return {{"windows", {128, 64}}, {"images", {4, 2048}}};
  switch (config.attn_type) {
    case AttnType::decoder:
      return {{"prefill", {2, 2048}}, {"decode", one_query_each(config, 4096)}};
    case AttnType::encoder_decoder:
      return {{"prompt", {8, 64, 1024}}, {"decode", one_query_each(config, 1024)}};
    default:
      return {{"short", {128, 48}}, {"long", {16, 512}}};
  }
}

Workload workload_for(const Config& config, Window window, const SequenceGroup& sequences) {
  constexpr int kLatentBlockSize = 64;
  constexpr double kSoftcap = 50;
  constexpr std::int64_t kTopK = 2048;
  if (config.has_window != (window != Window{})) {
    fail("window is (", window.left, ", ", window.right, "), but has_window is ",
         config.has_window ? "set" : "not set");
  }
  return {.sequences = {sequences},
          .attn_type = config.attn_type,
          .causal = config.causal,
          .dtype = config.dtype,
          .kv_cache_dtype = config.kv_cache_dtype,
          .num_heads = config.num_heads,
          .num_kv_heads = config.num_kv_heads,
          .head_size = config.head_size,
          .value_size = config.value_size,
          .window = window,
          .softcap = config.has_softcap ? std::optional(kSoftcap) : std::nullopt,
          .top_k = config.use_sparse ? std::optional(kTopK) : std::nullopt,
          .block_size =
              config.use_mla ? config.block_size.value_or(kLatentBlockSize) : config.block_size,
          .use_mla = config.use_mla,
          .has_sink = config.has_sink,
          .has_alibi = config.has_alibi,
          .vision = config.vision};
}

/// A backend may have declined some trials, so each speed counts as a share of its trial's best.
TunedLayer rank(const Config& config, const std::vector<Trial>& trials) {
  struct Score {
    double log_shares = 0;
    int trials = 0;
    bool failed = false;
  };
  const auto speed = [](const Measurement& one) { return one.operations / one.seconds; };
  std::map<std::string, Score> scores;
  for (const Trial& trial : trials) {
    const std::vector<Measurement>& all = trial.comparison.measurements;
    const double best = speed(std::ranges::max(all, {}, speed));
    for (const Measurement& one : all) {
      Score& score = scores[one.backend];
      score.log_shares += std::log(speed(one) / best);
      ++score.trials;
      score.failed = score.failed || !one.passed;
    }
  }
  TunedLayer tuned{layer_of(config)};
  for (const auto& [name, score] : scores) {
    (score.failed ? tuned.failed : tuned.ranking).push_back(name);
  }
  std::ranges::sort(tuned.ranking, std::greater(), [&](const std::string& name) {
    return scores.at(name).log_shares / scores.at(name).trials;
  });
  return tuned;
}

}  // namespace

Tuner::Tuner(const Platform& platform, double max_seconds)
    : platform_(&platform),
      // The profile in force must not hide a backend from the one that replaces it.
      options_{.max_seconds = max_seconds, .select = {.profile = std::make_shared<Profile>()}},
      profile_{.release = std::string(version()), .device = platform.info().product} {
  measuring::check(platform, options_);
}

int Tuner::steps(const Config& config, Window window) const {
  std::size_t count = 0;
  for (const auto& [name, sequences] : batches_for(config)) {
    const Config asked = measuring::config_of(workload_for(config, window, sequences));
    const auto selection = select(asked, *platform_, options_.select);
    if (!selection->forced_by.empty()) {
      fail(selection->forced_by, " forces ", selection->backend,
           ", which leaves nothing to compare; unset it to tune");
    }
    count += 1 + selection->alternatives.size();
  }
  return static_cast<int>(count);
}

Tuning Tuner::tune(const Config& config, Window window,
                   const std::function<void(const std::string&)>& on_step) {
  steps(config, window);  // Refuses before any time is spent.
  Tuning tuning;
  for (const NamedBatch& batch : batches_for(config)) {
    MeasureOptions options = options_;
    options.on_backend = [&](const std::string& backend) {
      if (on_step) on_step(concat(batch.name, " on ", backend));
    };
    const Workload workload = workload_for(config, window, batch.sequences);
    tuning.trials.push_back({batch.name, measure(workload, *platform_, options)});
  }
  tuning.result = rank(config, tuning.trials);
  for (const auto* names : {&tuning.result.ranking, &tuning.result.failed}) {
    for (const std::string& name : *names) {
      profile_.versions[name] = Registry::global().find(name).version();
    }
  }
  std::erase_if(profile_.layers,
                [&](const TunedLayer& old) { return old.layer == tuning.result.layer; });
  profile_.layers.push_back(tuning.result);
  return tuning;
}

}  // namespace regard
