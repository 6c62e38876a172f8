// The one file that includes cudnn-frontend, which is slow to compile.
#include "backends/cudnn/graph.hpp"

#include <cudnn_frontend.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "backends/cudnn/cache.hpp"
#include "backends/cudnn/library.hpp"
#include "gpu/host/runtime.hpp"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace regard::cudnn {
namespace {

namespace frontend = cudnn_frontend;
using frontend::DataType_t;
using Tensor = std::shared_ptr<frontend::graph::Tensor_attributes>;
using Extents = std::vector<std::int64_t>;

constexpr std::size_t kCachedGraphs = 256;

// The graph's names for its tensors. Each `Operand` is added to the first two.
constexpr std::int64_t kOperandId = 1;
constexpr std::int64_t kOffsetsId = kOperandId + kOperands;
constexpr std::int64_t kQueryLengthsId = kOffsetsId + kOperands;
constexpr std::int64_t kKeyLengthsId = kQueryLengthsId + 1;
constexpr std::int64_t kBiasId = kKeyLengthsId + 1;

/// A cuDNN handle serves one thread at a time.
struct Handle {
  std::mutex mutex;
  cudnnHandle_t handle = nullptr;
};

/// Made when planning, since that allocates, and kept for good. Runs never wait for a build.
struct DeviceState {
  Handle builder;
  Handle runner;
  /// A captured CUDA graph needs its kernels to stay loaded. Guarded by the runner's mutex.
  std::set<std::shared_ptr<const Graph>> captured;
};

DeviceState& state_of(int device) {
  static auto* const mutex = new std::mutex;
  static auto* const states = new std::map<int, DeviceState>;
  const std::lock_guard lock(*mutex);
  // Before any frontend call, which would remember a missing symbol for good.
  if (states->empty()) frontend::cudnn_dlhandle = library().handle;
  DeviceState& state = (*states)[device];
  for (cudnnHandle_t* handle : {&state.builder.handle, &state.runner.handle}) {
    if (*handle != nullptr) continue;
    cudnnHandle_t created = nullptr;
    const cudnnStatus_t status = frontend::detail::create_handle(&created);
    if (status != CUDNN_STATUS_SUCCESS) {
      fail<DeviceError>("cudnnCreate failed: ", frontend::detail::get_error_string(status));
    }
    *handle = created;
  }
  return state;
}

DataType_t data_type(DType dtype) {
  if (dtype == DType::float32) return DataType_t::FLOAT;
  return dtype == DType::float16 ? DataType_t::HALF : DataType_t::BFLOAT16;
}

/// States the attention that a key stands for.
class Description {
 public:
  Description(frontend::graph::Graph& graph, const GraphKey& key) : graph_(graph), key_(key) {}

  void write() {
    // Told the SM version, the frontend does not go looking for a shared CUDA runtime.
    graph_.set_sm_version(key_.compute_capability)
        .set_io_data_type(data_type(key_.dtype))
        .set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT);
    const Tensor q = rows(input(), kQueries, key_.given_q());
    const Tensor k = rows(input(), kKeys, key_.k);
    const Tensor v = rows(input(), kValues, key_.v);
    const auto [out, lse] = graph_.sdpa(q, k, v, attributes());
    rows(out, kOut, key_.out)->set_output(true);
    if (key_.lse) rows(lse, kLse, *key_.lse)->set_output(true).set_data_type(DataType_t::FLOAT);
  }

 private:
  Tensor input() { return graph_.tensor(frontend::graph::Tensor_attributes()); }

  Tensor column(std::int64_t id, std::int64_t size, DataType_t type) {
    Tensor tensor = input();
    tensor->set_uid(id).set_dim({size, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type);
    return tensor;
  }

  Tensor rows(Tensor tensor, Operand operand, Strides strides) {
    const bool of_keys = operand == kKeys || operand == kValues;
    const std::int64_t heads = of_keys ? key_.kv_heads : key_.heads;
    const std::int64_t tokens = of_keys ? key_.max_keys : key_.max_queries;
    // The offsets take its place, but a slot stride must be stated all the same.
    const std::int64_t slot_stride = std::max(tokens * strides.token, heads * strides.head);
    tensor->set_uid(kOperandId + operand)
        .set_dim({key_.slots, heads, tokens, operand == kLse ? 1 : key_.head_size})
        .set_stride({slot_stride, strides.head, strides.token, 1})
        .set_ragged_offset(column(kOffsetsId + operand, key_.slots + 1, DataType_t::INT64));
    return tensor;
  }

  Tensor bias(const Bias& bias) {
    const Extents shape{bias.per_sequence ? key_.slots : 1, bias.per_head ? key_.heads : 1,
                        bias.per_query ? key_.max_queries : 1, key_.max_keys};
    Tensor tensor = input();
    tensor->set_uid(kBiasId)
        .set_dim(shape)
        .set_stride({shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1})
        .set_data_type(data_type(bias.dtype));
    return tensor;
  }

  frontend::graph::SDPA_attributes attributes() {
    frontend::graph::SDPA_attributes attributes;
    attributes.set_generate_stats(key_.lse.has_value())
        .set_attn_scale(key_.scale)
        .set_padding_mask(true)
        .set_seq_len_q(column(kQueryLengthsId, key_.slots, DataType_t::INT32))
        .set_seq_len_kv(column(kKeyLengthsId, key_.slots, DataType_t::INT32));
    if (key_.bias) attributes.set_bias(bias(*key_.bias));
    if (key_.left != Window::kUnbounded || key_.right != Window::kUnbounded) {
      attributes.set_diagonal_alignment(frontend::DiagonalAlignment_t::BOTTOM_RIGHT);
    }
    // cuDNN's left bound counts the query's own position.
    if (key_.left != Window::kUnbounded) attributes.set_diagonal_band_left_bound(key_.left + 1);
    if (key_.right != Window::kUnbounded) attributes.set_diagonal_band_right_bound(key_.right);
    return attributes;
  }

  frontend::graph::Graph& graph_;
  const GraphKey& key_;
};

class BuiltGraph final : public Graph, public std::enable_shared_from_this<BuiltGraph> {
 public:
  explicit BuiltGraph(const GraphKey& key) : state_(state_of(key.device)) {
    Description(graph_, key).write();
    const std::lock_guard lock(state_.builder.mutex);
    frontend::error_t status = graph_.build(state_.builder.handle, {frontend::HeurMode_t::A});
    if (status.is_good()) status = graph_.get_workspace_size(workspace_bytes_);
    if (status.is_bad()) {
      fail<Declined>("cuDNN ", version_text(library().version),
                     " built no plan: ", status.get_message());
    }
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void execute(const Arguments& arguments, Stream stream) const override {
    std::unordered_map<std::int64_t, void*> addresses{
        {kQueryLengthsId, arguments.slots.query_lengths},
        {kKeyLengthsId, arguments.slots.key_lengths},
        {kBiasId, arguments.bias},
    };
    for (int operand = 0; operand < kOperands; ++operand) {
      addresses[kOperandId + operand] = arguments.operands[operand];
      addresses[kOffsetsId + operand] = arguments.slots.offsets[operand];
    }
    auto* const queue = static_cast<cudaStream_t>(stream);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    gpu::check_cuda(cudaStreamIsCapturing(queue, &capture), "cudaStreamIsCapturing");

    const std::lock_guard lock(state_.runner.mutex);
    if (capture != cudaStreamCaptureStatusNone) state_.captured.insert(shared_from_this());
    const cudnnStatus_t set = frontend::detail::set_stream(state_.runner.handle, queue);
    if (set != CUDNN_STATUS_SUCCESS) {
      fail<DeviceError>("cudnnSetStream failed: ", frontend::detail::get_error_string(set));
    }
    frontend::error_t status = graph_.execute(state_.runner.handle, addresses, arguments.workspace);
    if (status.is_bad()) fail<DeviceError>("running cuDNN's plan failed: ", status.get_message());
  }

 private:
  DeviceState& state_;
  frontend::graph::Graph graph_;
  std::int64_t workspace_bytes_ = 0;
};

std::atomic<std::int64_t> built_count{0};

/// A graph's last user may be on any thread. If CUDA has shut down, the graph is left as it is.
void destroy(const BuiltGraph* unused, int device) noexcept try {
  const gpu::CurrentDevice current(device);
  const gpu::OutsideCapture outside;
  delete unused;
} catch (const std::exception&) {
  return;
}

std::shared_ptr<const Graph> build(const GraphKey& key) {
  const gpu::OutsideCapture outside;  // cuDNN allocates and loads code as it sets up.
  std::shared_ptr<BuiltGraph> graph(
      new BuiltGraph(key),
      [device = key.device](const BuiltGraph* unused) { destroy(unused, device); });
  ++built_count;
  return graph;
}

}  // namespace

std::shared_ptr<const Graph> graph_for(const GraphKey& key) {
  // Never destroyed: CUDA may be gone by the time that statics are.
  static auto* const cache = new Cache<GraphKey, Graph>(kCachedGraphs);
  try {
    return cache->get(key, [&] { return build(key); });
  } catch (const std::runtime_error& error) {
    // Also a handle that could not be made, or a missing symbol: another backend may still work.
    throw Declined(error.what());
  }
}

std::int64_t graphs_built() { return built_count; }

}  // namespace regard::cudnn
