// Plans, and the threads that run them. docs/cpu.md gives the overview.
#include "backends/cpu/backend.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>

#include "backends/cpu/isa.hpp"
#include "backends/cpu/schedule.hpp"
#include "backends/cpu/scratch.hpp"
#include "core/magnitudes.hpp"
#include "core/scalar.hpp"
#include "core/text.hpp"

namespace regard::cpu {
namespace {

/// Elements below which waking other threads costs more than it saves.
constexpr std::int64_t kParallelElements = 1 << 18;

void clear_token(const Tensors& tensors, std::int64_t outer, std::int64_t token) {
  const TensorView& out = tensors.out;
  const std::int64_t run = out.strides[3] == 1 ? out.shape[3] : 1;
  for (std::int64_t head = 0; head < out.shape[2]; ++head) {
    for (std::int64_t channel = 0; channel < out.shape[3]; channel += run) {
      std::memset(out.at(outer, token, head, channel), 0, run * size_of(out.dtype));
    }
    if (tensors.lse) {
      store_as(tensors.lse.at(outer, token, head), -std::numeric_limits<float>::infinity());
    }
  }
}

/// Writes the rows that no sequence owns.
void clear_padding(const Batch& batch, const Tensors& tensors, int threads) {
  const Sequences& queries = batch.queries;
  const TensorView& out = tensors.out;
  const auto owned_by = [&](std::int64_t outer) {
    return queries.offsets ? Span{0, index_at(queries.offsets, batch.size)} : queries.span(outer);
  };
  std::int64_t spare = 0;
  for (std::int64_t outer = 0; outer < out.shape[0]; ++outer) {
    spare += queries.tokens - owned_by(outer).length;
  }
  if (spare == 0) return;
  const bool large = spare * out.shape[2] * out.shape[3] > kParallelElements;
#pragma omp parallel num_threads(threads) if (large)
  for (std::int64_t outer = 0; outer < out.shape[0]; ++outer) {
    const Span owned = owned_by(outer);
#pragma omp for nowait
    for (std::int64_t i = 0; i < queries.tokens - owned.length; ++i) {
      clear_token(tensors, outer, i < owned.start ? i : i + owned.length);
    }
  }
}

class CpuPlan final : public Plan {
 public:
  explicit CpuPlan(const Request& request)
      : Plan(request), isa_(choose_isa()), threads_(omp_get_max_threads()) {
    if (const auto why = beyond_float32(request)) throw Declined(*why);
    Arena one_thread;
    const Scratch scratch(request, one_thread);
    thread_bytes_ = one_thread.bytes();
    Arena all;
    const Schedule schedule(request, all);
    take_thread_memory(all);
    workspace_bytes_ = all.bytes();
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  std::string describe() const override {
    return concat(isa_.name, ", up to ", threads_, threads_ == 1 ? " thread" : " threads");
  }

 private:
  std::byte* take_thread_memory(Arena& arena) const {
    return arena.take<std::byte>(threads_ * static_cast<std::int64_t>(thread_bytes_));
  }

  void launch(const Tensors& tensors, const Execution& execution) const override {
    // The option arrays may have changed since planning.
    if (const auto why = beyond_float32(request())) fail(*why, "; plan again");
    FirstFailure failure;
    const Call call{request().config, request().batch, tensors, failure};
    Arena arena(execution.workspace);
    Schedule schedule(request(), arena);
    std::byte* const memory = take_thread_memory(arena);

    // The workspace has room for the threads that there were when planning.
    const int available = std::min(threads_, omp_get_max_threads());
    clear_padding(call.batch, tensors, available);
    const int threads = schedule.divide(available);
    for (Wave wave = schedule.next_wave(); wave.tasks != 0; wave = schedule.next_wave()) {
      std::atomic<std::int64_t> taken = 0;
      std::atomic<int> working = 0;
#pragma omp parallel num_threads(threads) if (wave.tasks > 1)
      {
        const int thread = omp_get_thread_num();
        const int team = omp_get_num_threads();
        Arena own(memory + thread * thread_bytes_);
        const Scratch scratch(request(), own);
        ++working;
        for (std::int64_t index = thread; index < wave.tasks && !failure.should_stop();
             index = team + taken++) {
          isa_.kernels->attend(call, schedule.task(wave, index), scratch);
        }
        --working;
        failure.watch(working);
        if (wave.has_parts) merge_parts(call, wave);
      }
      failure.rethrow();
    }
  }

  /// Called by every thread of a team.
  void merge_parts(const Call& call, const Wave& wave) const {
#pragma omp barrier
    if (call.failure.failed()) return;
    for (const Division& division : wave.divisions) {
      const Sequence& sequence = division.sequence;
      if (sequence.parts == 1) continue;
#pragma omp for collapse(2) nowait
      for (int kv_head = 0; kv_head < call.config.num_kv_heads; ++kv_head) {
        for (std::int64_t row = 0; row < sequence.rows; ++row) {
          isa_.kernels->merge(call, sequence, kv_head, row);
        }
      }
    }
  }

  Isa isa_;
  int threads_;
  std::size_t thread_bytes_ = 0;
  std::size_t workspace_bytes_ = 0;
};

class CpuBackend final : public Backend {
 public:
  std::string_view name() const override { return "cpu"; }

  Capabilities capabilities() const override {
    return {
        .attn_types = {AttnType::decoder, AttnType::encoder, AttnType::encoder_only,
                       AttnType::encoder_decoder},
        .dtypes = {DType::float32, DType::float16, DType::bfloat16},
        .kv_cache_dtypes = {DType::float8_e4m3, DType::float8_e5m2},
        .head_sizes = Sizes::any().up_to(kMaxHeadSize),
        .block_sizes = Sizes::any(),
        .features = known_features(),
    };
  }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& /*device*/) const override {
    return std::make_unique<CpuPlan>(request);
  }
};

}  // namespace

std::shared_ptr<const Backend> make_backend() { return std::make_shared<CpuBackend>(); }

}  // namespace regard::cpu
