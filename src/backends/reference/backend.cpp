// The contract, written to be read: one query at a time, in float64.
// It shares no mask or softmax code with the other backends, which are tested against it.
#include "backends/reference/backend.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "core/parallel.hpp"
#include "core/scalar.hpp"
#include "core/score_terms.hpp"

namespace regard::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLargestFloat = std::numeric_limits<float>::max();

struct Query {
  std::int64_t sequence;
  std::int64_t head;
  std::int64_t token;     // Along q's token axis.
  std::int64_t index;     // Within its sequence.
  std::int64_t position;  // Among the keys: the last query stands at the last key.
  Span keys;
};

struct Result {
  std::vector<double> out;
  double lse = -kInfinity;
};

class Attention {
 public:
  Attention(const Request& request, const Tensors& tensors)
      : config_(request.config), batch_(request.batch), tensors_(tensors) {}

  void run() const {
    zero_everything();  // Rows that no sequence owns stay so.
    for (std::int64_t sequence = 0; sequence < batch_.size; ++sequence) {
      const Span queries = batch_.queries.span(sequence);
      const Span keys = batch_.keys.span(sequence);
      FirstFailure failure;
#pragma omp parallel for collapse(2) schedule(dynamic, 8) if (queries.length * keys.length > 4096)
      for (std::int64_t head = 0; head < config_.num_heads; ++head) {
        for (std::int64_t i = 0; i < queries.length; ++i) {
          const Query query{sequence, head, queries.start + i, i, keys.length - queries.length + i,
                            keys};
          if (failure.should_stop()) continue;
          failure.attempt([&] { write(sequence, query.token, head, attend(query)); });
        }
      }
      failure.rethrow();
    }
  }

 private:
  Result attend(const Query& query) const {
    const std::int64_t kv_head = query.head / (config_.num_heads / config_.num_kv_heads);
    std::vector<double> q(config_.head_size);
    for (int c = 0; c < config_.head_size; ++c) {
      q[c] = real_at(tensors_.q, query.sequence, query.token, query.head, c);
    }

    std::vector<std::int64_t> seen;
    std::vector<double> scores;
    for (const std::int64_t key : candidates(query)) {
      if (!visible(query, key)) continue;
      double dot = 0;
      const auto [outer, token] = locate(query, key);
      for (int c = 0; c < config_.head_size; ++c) {
        dot += q[c] * real_at(tensors_.k, outer, token, kv_head, c);
      }
      seen.push_back(key);
      scores.push_back(score(query, key, dot * scale_at(batch_.k_scale, kv_head)));
    }
    if (batch_.sinks) scores.push_back(real_at(batch_.sinks, query.head));  // It has no value.

    Result result{std::vector<double>(config_.value_size)};
    if (std::ranges::all_of(scores, [](double s) { return s == -kInfinity; })) return result;
    const double largest = *std::max_element(scores.begin(), scores.end());
    double sum = 0;
    for (const double s : scores) sum += std::exp(s - largest);
    // It is stored as float32, where -inf would say that the row saw no key.
    result.lse = std::clamp(largest + std::log(sum), -kLargestFloat, kLargestFloat);
    for (std::size_t n = 0; n < seen.size(); ++n) {
      const double weight = std::exp(scores[n] - largest) / sum * scale_at(batch_.v_scale, kv_head);
      const auto [outer, token] = locate(query, seen[n]);
      for (int c = 0; c < config_.value_size; ++c) {
        result.out[c] += weight * real_at(tensors_.v, outer, token, kv_head, c);
      }
    }
    return result;
  }

  /// Every key of the sequence, or those that `indices` names, each once.
  std::vector<std::int64_t> candidates(const Query& query) const {
    std::vector<bool> named(query.keys.length, !batch_.indices);
    for (std::int64_t n = 0; batch_.indices && n < batch_.indices.shape[2]; ++n) {
      const std::int64_t key = index_at(batch_.indices, query.sequence, query.token, n);
      if (key != -1) named[key] = true;
    }
    std::vector<std::int64_t> keys;
    for (std::int64_t key = 0; key < query.keys.length; ++key) {
      if (named[key]) keys.push_back(key);
    }
    return keys;
  }

  bool visible(const Query& query, std::int64_t key) const {
    if (batch_.mask && mask_term(query, key) == -kInfinity) return false;
    if (batch_.block_mask &&
        !block_is_visible(batch_, query.sequence, query.head, query.index, key))
      return false;
    if (share_a_prefix_range(query, key)) return true;
    const auto [left, right] = batch_.window;
    if (config_.causal && key > query.position) return false;
    if (left != Window::kUnbounded && key < query.position - left) return false;
    return right == Window::kUnbounded || key <= query.position + right;
  }

  bool share_a_prefix_range(const Query& query, std::int64_t key) const {
    const TensorView& ranges = batch_.prefix_ranges;
    for (std::int64_t n = 0; ranges && n < ranges.shape[1]; ++n) {
      const std::int64_t begin = index_at(ranges, query.sequence, n, 0);
      const std::int64_t end = index_at(ranges, query.sequence, n, 1);
      if (begin <= std::min(query.position, key) && std::max(query.position, key) < end)
        return true;
    }
    return false;
  }

  double score(const Query& query, std::int64_t key, double dot) const {
    double s = dot * batch_.scale;
    if (config_.has_softcap) s = batch_.softcap * std::tanh(s / batch_.softcap);
    if (batch_.alibi_slopes) {
      const auto distance = static_cast<double>(std::abs(query.position - key));
      s -= alibi_slope(batch_, query.sequence, query.head) * distance;
    }
    return batch_.mask ? s + mask_term(query, key) : s;
  }

  double mask_term(const Query& query, std::int64_t key) const {
    const std::byte* entry = batch_.mask.at(query.sequence, query.head, query.index, key);
    if (batch_.mask.dtype != DType::boolean) return load_real(entry, batch_.mask.dtype);
    return *entry != std::byte{0} ? 0 : -kInfinity;
  }

  /// A key's place along the first two axes of k and v.
  std::pair<std::int64_t, std::int64_t> locate(const Query& query, std::int64_t key) const {
    if (!batch_.block_table) return {query.sequence, query.keys.start + key};
    const std::int64_t block_size = tensors_.k.shape[1];
    return {index_at(batch_.block_table, query.sequence, key / block_size), key % block_size};
  }

  void zero_everything() const {
    const Result nothing{std::vector<double>(config_.value_size)};
    for (std::int64_t outer = 0; outer < tensors_.out.shape[0]; ++outer) {
      for (std::int64_t token = 0; token < tensors_.out.shape[1]; ++token) {
        for (int head = 0; head < config_.num_heads; ++head) write(outer, token, head, nothing);
      }
    }
  }

  void write(std::int64_t outer, std::int64_t token, std::int64_t head,
             const Result& result) const {
    for (int c = 0; c < config_.value_size; ++c) {
      store_real(tensors_.out.at(outer, token, head, c), config_.dtype, result.out[c]);
    }
    if (tensors_.lse) store_real(tensors_.lse.at(outer, token, head), DType::float32, result.lse);
  }

  const Config& config_;
  const Batch& batch_;
  const Tensors& tensors_;
};

class ReferencePlan final : public Plan {
 public:
  explicit ReferencePlan(const Request& request) : Plan(request) {}

  std::string describe() const override { return "float64, one query at a time"; }

 private:
  void launch(const Tensors& tensors, const Execution& /*execution*/) const override {
    Attention(request(), tensors).run();
  }
};

class ReferenceBackend final : public Backend {
 public:
  std::string_view name() const override { return "reference"; }

  Capabilities capabilities() const override {
    return {
        .attn_types = {AttnType::decoder, AttnType::encoder, AttnType::encoder_only,
                       AttnType::encoder_decoder},
        .dtypes = {DType::float64, DType::float32, DType::float16, DType::bfloat16},
        .kv_cache_dtypes = {DType::float8_e4m3, DType::float8_e5m2},
        .head_sizes = Sizes::any().up_to(kMaxHeadSize),
        .block_sizes = Sizes::any(),
        .features = known_features(),
    };
  }

  std::unique_ptr<Plan> plan(const Request& request, const DeviceInfo& /*device*/) const override {
    return std::make_unique<ReferencePlan>(request);
  }
};

}  // namespace

std::shared_ptr<const Backend> make_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace regard::reference
