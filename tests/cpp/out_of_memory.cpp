// Each allocation of a call fails in turn. The call must throw `std::bad_alloc`, and work
// afterwards.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <numeric>
#include <vector>

#include "support.hpp"

namespace {

constinit std::atomic<std::int64_t> allocations_before_failure = -1;

void* allocate(std::size_t bytes, std::size_t alignment) {
  void* memory = nullptr;
  if (allocations_before_failure-- == 0 || posix_memalign(&memory, alignment, bytes) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}

}  // namespace

void* operator new(std::size_t bytes) { return allocate(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<std::size_t>(alignment));
}
// Its callers, such as a stable sort, do without.
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept {
  operator delete(memory);
}

namespace regard::test {
namespace {

/// Runs `call` with its first allocation failing, then its second, until it needs no more.
template <class Call, class Check>
void starve(const Call& call, const Check& after_failure) {
  for (std::int64_t allowed = 0;; ++allowed) {
    allocations_before_failure = allowed;
    try {
      call();
    } catch (const std::bad_alloc&) {
      after_failure();
      continue;
    }
    EXPECT_GE(allocations_before_failure.exchange(-1), 0) << "a failure went unreported";
    EXPECT_GT(allowed, 0) << "the call allocates nothing";
    return;
  }
}

/// [tokens, 2, 8] numbers, all different.
struct Rows {
  explicit Rows(std::int64_t tokens) : tokens(tokens), values(tokens * 16) {
    std::ranges::generate(values, [angle = 0.0F]() mutable { return std::sin(++angle); });
  }

  TensorView view() const {
    return TensorView::contiguous(values.data(), DType::float32, {tokens, 2, 8});
  }

  std::int64_t tokens;
  std::vector<float> values;
};

constexpr std::int64_t kManyTokens = 5000;  // Enough for several threads.

TEST(OutOfMemory, InAttentionLeavesTheNextCallRight) {
  const Rows q(1);
  const Rows kv(kManyTokens);
  for (const char* backend : {"cpu", "reference"}) {
    const Rows out(1);
    const Rows expected(1);
    const auto attend = [&](const Rows& result) {
      attention({q.view(), kv.view(), kv.view(), result.view()}, {.backend = backend});
    };
    starve([&] { attend(out); }, [] {});
    attend(expected);
    EXPECT_EQ(out.values, expected.values);
    EXPECT_NE(out.values, q.values);
  }
}

TEST(OutOfMemory, InSelectionLeavesNoPartOfAReportBehind) {
  const Config config{.head_size = 256, .block_size = 48};
  starve([&] { select(config, platform("cuda:sm90")); }, [] {});
  Registry fresh;
  for (const Backend* backend : Registry::global().backends()) {
    fresh.add(std::shared_ptr<const Backend>(backend, [](const Backend* /*borrowed*/) {}));
  }
  EXPECT_EQ(to_string(*select(config, platform("cuda:sm90"))),
            to_string(*fresh.select(config, platform("cuda:sm90"))));
}

TEST(OutOfMemory, InWriteKvLeavesTheCacheAsItWas) {
  const Rows rows(kManyTokens);
  std::vector<std::int32_t> slots(kManyTokens);
  std::iota(slots.begin(), slots.end(), 0);
  const std::vector<float> zeros(rows.values.size());
  std::array<std::vector<float>, 2> caches{zeros, zeros};
  const auto blocks = [](std::vector<float>& cache) {
    return TensorView::contiguous(cache.data(), DType::float32, {kManyTokens / 4, 4, 2, 8});
  };
  const CacheWrite write{rows.view(), rows.view(), blocks(caches[0]), blocks(caches[1]),
                         TensorView::contiguous(slots.data(), DType::int32, {kManyTokens})};
  starve([&] { write_kv(write); }, [&] { EXPECT_TRUE(caches[0] == zeros && caches[1] == zeros); });
  EXPECT_TRUE(caches[0] == rows.values && caches[1] == rows.values);
}

TEST(OutOfMemory, InRotaryTurnsNothingInPlace) {
  const Rows before(kManyTokens);
  const Rows q(kManyTokens);
  const Rows k(kManyTokens);
  const TensorView table =
      TensorView::contiguous(before.values.data(), DType::float32, {kManyTokens, 4});
  starve([&] { rotary({q.view(), k.view(), table, table, q.view(), k.view()}); },
         [&] { EXPECT_TRUE(q.values == before.values && k.values == before.values); });
  EXPECT_TRUE(q.values != before.values && k.values == q.values);
}

TEST(OutOfMemory, InMergeLeavesTheNextCallRight) {
  const auto partial = [](const Rows& out, const Rows& lse) {
    return Partial{out.view(),
                   TensorView::contiguous(lse.values.data(), DType::float32, {kManyTokens, 2})};
  };
  const Rows part(kManyTokens);
  Rows out(kManyTokens);
  const Rows lse(kManyTokens);
  std::ranges::fill(out.values, 0.0F);
  const Merge one_part{{partial(part, part)}, partial(out, lse)};
  starve([&] { merge(one_part); }, [] {});
  EXPECT_TRUE(out.values == part.values);
}

}  // namespace
}  // namespace regard::test
