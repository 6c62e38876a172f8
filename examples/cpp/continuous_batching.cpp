// A serving loop. Requests join and leave a batch that mixes chunks of prompts with decoding, and
// each step replays one CUDA graph, which writes the cache and attends for every layer. Random
// numbers stand for the model's projections, and the reference backend checks every result.
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <exception>
#include <functional>
#include <iostream>
#include <memory>
#include <numeric>
#include <random>
#include <regard/regard.hpp>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

namespace {

using regard::DType;
using regard::TensorView;

constexpr int kLayers = 2;
constexpr std::int64_t kHeads = 8;
constexpr std::int64_t kKvHeads = 2;
constexpr std::int64_t kHeadSize = 64;
constexpr std::int64_t kQueryRow = kHeads * kHeadSize;
constexpr std::int64_t kKeyRow = kKvHeads * kHeadSize;

// The graph fixes these sizes. What a step leaves unused is padding.
constexpr std::int64_t kMostRequests = 4;
constexpr std::int64_t kMostTokens = 128;
constexpr std::int64_t kBlockSize = 16;
constexpr std::int64_t kTableWidth = 48;
constexpr std::int64_t kBlocks = 64;

constexpr regard::Device kGpu{regard::DeviceType::cuda, 0};
constexpr double kTolerance = 1e-3;
constexpr int kSkipped = 77;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// An array on the GPU, and its copy on the host.
template <class T, DType kDType>
struct Mirrored {
  Mirrored(std::initializer_list<std::int64_t> shape)
      : view(TensorView::contiguous(nullptr, kDType, shape, kGpu)),
        host(view.elements()),
        memory(regard::platform(kGpu).allocate(bytes())) {
    view.data = memory.get();
  }

  std::size_t bytes() const { return host.size() * sizeof(T); }

  void upload(cudaStream_t stream) const {
    check(cudaMemcpyAsync(view.data, host.data(), bytes(), cudaMemcpyHostToDevice, stream));
  }

  void download(cudaStream_t stream) {
    check(cudaMemcpyAsync(host.data(), view.data, bytes(), cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
  }

  TensorView view;
  std::vector<T> host;
  regard::Buffer memory;
};

using Halves = Mirrored<__half, DType::float16>;
using Integers = Mirrored<std::int32_t, DType::int32>;

struct Layer {
  regard::Tensors tensors() const { return {q.view, k_cache.view, v_cache.view, out.view}; }

  Halves q{kMostTokens, kHeads, kHeadSize};
  Halves k{kMostTokens, kKvHeads, kHeadSize};
  Halves v{kMostTokens, kKvHeads, kHeadSize};
  Halves out{kMostTokens, kHeads, kHeadSize};
  Halves k_cache{kBlocks, kBlockSize, kKvHeads, kHeadSize};
  Halves v_cache{kBlocks, kBlockSize, kKvHeads, kHeadSize};
};

/// What changes from step to step. The kernels read it on the GPU, so the graph stays valid.
struct Step {
  Integers offsets{kMostRequests + 1};
  Integers lengths{kMostRequests};
  Integers block_table{kMostRequests, kTableWidth};
  Integers slots{kMostTokens};
};

/// One request's keys and values in one layer, unpaged. Only the check uses them.
struct History {
  std::vector<float> k;
  std::vector<float> v;
};

struct Request {
  std::int64_t prompt;
  std::int64_t total;  // With the tokens to generate.
  std::int64_t cached = 0;
  std::vector<std::int32_t> blocks{};
  std::array<History, kLayers> history{};
};

/// First come, first served. A request is admitted once there are blocks for all its tokens.
class Scheduler {
 public:
  explicit Scheduler(std::deque<Request> requests) : waiting_(std::move(requests)), free_(kBlocks) {
    std::iota(free_.begin(), free_.end(), 0);
  }

  /// Fills in the next step, and returns its requests: none when all are done.
  std::span<Request> next(Step& step) {
    retire();
    admit();
    std::ranges::fill(step.lengths.host, 0);
    std::ranges::fill(step.slots.host, -1);
    std::int64_t row = 0;
    for (std::int64_t i = 0; i < std::ssize(running_); ++i) {
      Request& request = running_[i];
      const std::int64_t room = kMostTokens - row - (std::ssize(running_) - 1 - i);
      const std::int64_t tokens =
          std::clamp<std::int64_t>(request.prompt - request.cached, 1, room);
      step.offsets.host[i] = row;
      for (const std::int64_t end = row + tokens; row < end; ++row) {
        const std::int64_t key = request.cached++;
        step.slots.host[row] = request.blocks[key / kBlockSize] * kBlockSize + key % kBlockSize;
      }
      step.lengths.host[i] = request.cached;
      std::ranges::copy(request.blocks, step.block_table.host.begin() + i * kTableWidth);
    }
    std::ranges::fill(std::span(step.offsets.host).subspan(running_.size()), row);
    return running_;
  }

 private:
  static bool is_done(const Request& request) { return request.cached == request.total; }

  void retire() {
    for (const Request& request : running_) {
      if (is_done(request)) free_.insert(free_.end(), request.blocks.begin(), request.blocks.end());
    }
    std::erase_if(running_, is_done);
  }

  void admit() {
    while (!waiting_.empty() && std::ssize(running_) < kMostRequests) {
      const std::int64_t blocks = (waiting_.front().total + kBlockSize - 1) / kBlockSize;
      if (blocks > std::min(kTableWidth, kBlocks)) throw std::length_error("a request is too long");
      if (blocks > std::ssize(free_)) return;
      running_.push_back(std::move(waiting_.front()));
      waiting_.pop_front();
      running_.back().blocks.assign(free_.end() - blocks, free_.end());
      free_.resize(free_.size() - blocks);
    }
  }

  std::deque<Request> waiting_;
  std::vector<Request> running_;
  std::vector<std::int32_t> free_;
};

using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using Graph = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  return {stream, cudaStreamDestroy};
}

Graph capture(cudaStream_t stream, const std::function<void()>& work) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  work();
  cudaGraph_t recorded = nullptr;
  check(cudaStreamEndCapture(stream, &recorded));
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(recorded, cudaGraphDestroy);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, recorded));
  return {graph, cudaGraphExecDestroy};
}

/// Adds one request's rows of a step to its history, and compares their result with the reference.
double relative_error(const Layer& layer, std::int64_t begin, std::int64_t end, History& history) {
  const auto append = [&](std::vector<float>& to, const Halves& from, std::int64_t width) {
    to.insert(to.end(), from.host.begin() + begin * width, from.host.begin() + end * width);
  };
  const auto rows = [](const std::vector<float>& values, std::int64_t heads) {
    const std::int64_t tokens = std::ssize(values) / (heads * kHeadSize);
    return TensorView::contiguous(values.data(), DType::float32, {tokens, heads, kHeadSize});
  };
  std::vector<float> q;
  std::vector<float> got;
  append(q, layer.q, kQueryRow);
  append(got, layer.out, kQueryRow);
  append(history.k, layer.k, kKeyRow);
  append(history.v, layer.v, kKeyRow);
  std::vector<float> wanted(got.size());
  regard::attention(
      {rows(q, kHeads), rows(history.k, kKvHeads), rows(history.v, kKvHeads), rows(wanted, kHeads)},
      {.causal = true, .backend = "reference"});

  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    difference += std::pow(got[i] - wanted[i], 2);
    norm += std::pow(wanted[i], 2);
  }
  return std::sqrt(difference / norm);
}

bool serve(Scheduler scheduler) {
  const Stream stream = make_stream();
  std::array<Layer, kLayers> layers;
  Step step;

  const auto plan = regard::plan(layers[0].tensors(), {.cu_seqlens_q = step.offsets.view,
                                                       .seq_lens = step.lengths.view,
                                                       .block_table = step.block_table.view,
                                                       .causal = true});
  const regard::Buffer workspace = regard::platform(kGpu).allocate(plan->workspace_bytes());
  std::cout << plan->selection().backend << ": " << plan->describe() << '\n';

  const Graph graph = capture(stream.get(), [&] {
    plan->prepare(stream.get());  // Once for all layers, from the lengths of each replay.
    for (const Layer& layer : layers) {
      regard::write_kv(
          {layer.k.view, layer.v.view, layer.k_cache.view, layer.v_cache.view, step.slots.view},
          stream.get());
      plan->run(layer.tensors(), {stream.get(), workspace.get(), plan->workspace_bytes()});
    }
  });

  std::mt19937 engine(0);
  std::normal_distribution<float> normal;
  bool right = true;
  for (auto batch = scheduler.next(step); !batch.empty(); batch = scheduler.next(step)) {
    for (const Integers* array : {&step.offsets, &step.lengths, &step.block_table, &step.slots}) {
      array->upload(stream.get());
    }
    for (Layer& layer : layers) {
      for (Halves* array : {&layer.q, &layer.k, &layer.v}) {
        std::ranges::generate(array->host, [&] { return __float2half(normal(engine)); });
        array->upload(stream.get());
      }
    }
    check(cudaGraphLaunch(graph.get(), stream.get()));

    const std::vector<std::int32_t>& offsets = step.offsets.host;
    double worst = 0;
    for (int layer = 0; layer < kLayers; ++layer) {
      layers[layer].out.download(stream.get());
      for (std::size_t i = 0; i < batch.size(); ++i) {
        const double error =
            relative_error(layers[layer], offsets[i], offsets[i + 1], batch[i].history[layer]);
        right = right && error < kTolerance;
        worst = std::max(error, worst);
      }
    }
    std::cout << batch.size() << " requests, " << offsets.back() << " tokens: relative error "
              << worst << '\n';
  }
  return right;
}

}  // namespace

int main() {
  try {
    const auto is_gpu = [](const regard::Platform* each) { return each->info().device == kGpu; };
    if (std::ranges::none_of(regard::available_platforms(), is_gpu)) {
      std::cout << "No GPU is present, or Regard was built without CUDA.\n";
      return kSkipped;
    }
    const Scheduler scheduler({{.prompt = 40, .total = 52},
                               {.prompt = 700, .total = 706},
                               {.prompt = 3, .total = 6},
                               {.prompt = 130, .total = 140},
                               {.prompt = 17, .total = 33},
                               {.prompt = 300, .total = 304}});
    return serve(scheduler) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
