/* What the processor can do at best, on all of OpenMP's threads. cpu.py compiles and loads it. */
#include <stddef.h>
#include <string.h>

#ifdef __AVX512F__
enum { kVectorBytes = 64 };
#elif defined(__AVX__)
enum { kVectorBytes = 32 };
#else
enum { kVectorBytes = 16 };
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));

/* Enough independent sums to hide a multiply-add's latency, and few enough to stay in registers. */
enum { kChains = 12, kStreams = 4 };

static volatile float sink;

/* Returns the floating-point operations that it did. */
double multiply_adds(long steps, float factor) {
  double operations = 0;
#pragma omp parallel reduction(+ : operations)
  {
    Floats sums[kChains];
    for (int i = 0; i < kChains; ++i) sums[i] = (Floats){0} + (float)i;
    for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 16
      for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < kChains; ++i) {
      for (size_t lane = 0; lane < kVectorBytes / sizeof(float); ++lane) sink = sums[i][lane];
    }
    operations += 2.0 * steps * kChains * kVectorBytes / sizeof(float);
  }
  return operations;
}

/* Reads one word of each cache line, in several streams a thread, which one alone cannot match. */
void read_memory(const char* memory, long bytes) {
  const long part = bytes / kStreams;
  long total = 0;
#pragma omp parallel for reduction(^ : total)
  for (long at = 0; at < part; at += 64) {
    for (int stream = 0; stream < kStreams; ++stream) {
      long word = 0;
      memcpy(&word, memory + stream * part + at, sizeof(word));
      total ^= word;
    }
  }
  sink = (float)total;
}
