// The parts of the cudnn backend that need no GPU.
#include <atomic>
#include <future>
#include <latch>
#include <set>
#include <thread>

#include "backends/cudnn/cache.hpp"
#include "backends/cudnn/graph_key.hpp"
#include "backends/cudnn/library.hpp"
#include "support.hpp"

namespace regard::test {
namespace {

using cudnn::bucket;
using cudnn::GraphKey;

TEST(CudnnBuckets, DoubleUpTo64) {
  std::set<std::int64_t> buckets;
  for (std::int64_t size = 0; size <= 64; ++size) buckets.insert(bucket(size));
  EXPECT_EQ(buckets, (std::set<std::int64_t>{8, 16, 32, 64}));
}

TEST(CudnnBuckets, HoldTheBatchAndWasteAtMostAnEighthOfALargeOne) {
  for (std::int64_t size = 1; size <= cudnn::kMostSlots; ++size) {
    ASSERT_GE(bucket(size), size);
    ASSERT_EQ(bucket(bucket(size)), bucket(size));
    ASSERT_TRUE(size <= 64 || bucket(size) <= size + size / 8) << size;
  }
}

/// A ragged call whose arrays are never read.
struct Images {
  Images(std::int64_t count, std::int64_t tokens) {
    tensors.q = tensors.k = tensors.v = view(DType::bfloat16, {tokens, 16, 72});
    options.cu_seqlens_q = view(DType::int32, {count + 1});
  }

  static TensorView view(DType dtype, std::initializer_list<std::int64_t> shape) {
    alignas(16) static const char kNeverRead = 0;
    return TensorView::contiguous(&kNeverRead, dtype, shape, {DeviceType::cuda, 0});
  }

  GraphKey key() const { return cudnn::graph_key(make_request(tensors, options), device); }

  Tensors tensors;
  Options options;
  DeviceInfo device{.device = {DeviceType::cuda, 0}, .compute_capability = 90};
};

TEST(CudnnKeys, AreFourForAnyBatchOfUpTo64Images) {
  std::set<GraphKey> keys;
  for (std::int64_t count = 1; count <= 64; ++count) {
    for (const std::int64_t tokens : {1, 197, 4096, 16384}) {
      Images images(count, count * tokens);
      keys.insert(images.key());
      images.options.max_seqlen_q = images.options.max_seqlen_k = tokens;
      keys.insert(images.key());
    }
  }
  EXPECT_EQ(keys.size(), 4U);
}

TEST(CudnnKeys, MakeRoomForTheLongestSequenceThatMayCome) {
  Images images(2, 3 * cudnn::kFixedLength);
  EXPECT_GE(images.key().max_keys, 3 * cudnn::kFixedLength);
  images.options.max_seqlen_k = 4096;
  EXPECT_GE(images.key().max_keys, 3 * cudnn::kFixedLength);
}

TEST(CudnnKeys, MakeRoomForAllThatAMaskCoversWhateverTheBoundsSay) {
  Images images(2, 2000);
  images.options.mask = Images::view(DType::boolean, {700, 900});
  images.options.max_seqlen_q = images.options.max_seqlen_k = 16;
  EXPECT_GE(images.key().max_queries, 700);
  EXPECT_GE(images.key().max_keys, 900);
}

TEST(CudnnKeys, DifferInAllThatAPlanFixes) {
  const std::vector<void (*)(Images&)> changes{
      [](Images&) {},
      [](Images& call) { call.device.device.index = 1; },
      [](Images& call) { call.options.scale = 3; },
      [](Images& call) { call.options.causal = true; },
      [](Images& call) { call.options.window.left = 5; },
      [](Images& call) { call.options.window.right = 5; },
      [](Images& call) { call.options.return_lse = true; },
      [](Images& call) { call.options.mask = Images::view(DType::boolean, {9, 9}); },
      [](Images& call) { call.options.mask = Images::view(DType::float32, {9, 9}); },
      [](Images& call) { call.tensors.q.strides[0] *= 3; },
      [](Images& call) { call.tensors.k.strides[0] *= 3; },
      [](Images& call) { call.tensors.v.strides[0] *= 3; },
      [](Images& call) { call.tensors.v.strides[1] *= 3; },
      [](Images& call) { call.tensors.k.shape[1] = call.tensors.v.shape[1] = 4; },
      [](Images& call) {
        call.tensors.q.dtype = call.tensors.k.dtype = call.tensors.v.dtype = DType::float16;
      },
  };
  std::set<GraphKey> keys;
  for (const auto& change : changes) {
    Images images(2, 100);
    change(images);
    keys.insert(images.key());
  }
  EXPECT_EQ(keys.size(), changes.size());
}

using Numbers = cudnn::Cache<int, int>;

std::shared_ptr<const int> get(Numbers& cache, int key, int& builds) {
  return cache.get(key, [&] {
    ++builds;
    return std::make_shared<int>(key);
  });
}

TEST(CudnnCache, DropsWhatWasUsedLongestAgo) {
  Numbers cache(2);
  int builds = 0;
  const std::weak_ptr<const int> first = get(cache, 1, builds);
  const std::weak_ptr<const int> second = get(cache, 2, builds);
  for (const int key : {1, 3, 1, 3}) EXPECT_EQ(*get(cache, key, builds), key);
  EXPECT_EQ(builds, 3);
  EXPECT_FALSE(first.expired());
  EXPECT_TRUE(second.expired());
}

TEST(CudnnCache, BuildsOnceForThreadsThatMissTogether) {
  constexpr int kThreads = 8;
  Numbers cache(2);
  std::atomic<int> builds = 0;
  std::latch arrived(kThreads);
  const auto build = [&] {
    arrived.wait();
    return std::make_shared<int>(++builds);
  };
  std::vector<std::future<int>> results(kThreads);
  for (std::future<int>& result : results) {
    result = std::async(std::launch::async, [&] {
      arrived.count_down();
      return *cache.get(7, build);
    });
  }
  for (std::future<int>& result : results) EXPECT_EQ(result.get(), 1);
}

TEST(CudnnCache, ServesOtherKeysDuringABuild) {
  Numbers cache(2);
  int builds = 0;
  const auto build = [&] {
    return std::async(std::launch::async, [&] { return get(cache, 2, builds); }).get();
  };
  EXPECT_EQ(*cache.get(1, build), 2);
}

TEST(CudnnCache, RemembersARefusalButNotAFailure) {
  Numbers cache(2);
  int builds = 0;
  EXPECT_THROW(cache.get(1, []() -> std::shared_ptr<int> { throw Declined("no"); }), Declined);
  EXPECT_THROW(get(cache, 1, builds), Declined);
  EXPECT_THROW(cache.get(2, []() -> std::shared_ptr<int> { throw DeviceError("no"); }),
               DeviceError);
  EXPECT_EQ(*get(cache, 2, builds), 2);
  EXPECT_EQ(builds, 1);
}

bool says(const std::optional<std::string>& reason, std::string_view words) {
  return reason && reason->find(words) != std::string::npos &&
         reason->find("pip install") != std::string::npos;
}

TEST(CudnnVersions, OldOnesAreRefusedByGpu) {
  EXPECT_TRUE(says(cudnn::version_fault(90701, 90), "cuDNN 9.7.1 is too old for SM 9.0"));
  EXPECT_TRUE(says(cudnn::version_fault(91800, 86), "cuDNN 9.18.0 is too old for SM 8.6"));
  EXPECT_TRUE(says(cudnn::version_fault(91501, 120), "too old for SM 12.0"));
  EXPECT_EQ(cudnn::version_fault(91002, 90), std::nullopt);
  EXPECT_EQ(cudnn::version_fault(91002, 103), std::nullopt);
  EXPECT_EQ(cudnn::version_fault(91801, 80), std::nullopt);
}

TEST(CudnnVersions, KnownBadOnesAreRefused) {
  for (const std::size_t version : {91000, 91001, 91400}) {
    EXPECT_TRUE(says(cudnn::version_fault(version, 90), "known to give wrong results"));
  }
  EXPECT_EQ(cudnn::version_fault(91401, 90), std::nullopt);
}

TEST(CudnnLibrary, ThatIsMissingOrIsAnotherIsAReason) {
  const cudnn::Library library = cudnn::open_library({"/nowhere/libcudnn.so.9", "libm.so.6"});
  EXPECT_EQ(library.handle, nullptr);
  EXPECT_TRUE(says(library.failure, "/nowhere/libcudnn.so.9"));
}

}  // namespace
}  // namespace regard::test
