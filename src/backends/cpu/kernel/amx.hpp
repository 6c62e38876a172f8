// AMX's instructions, on eight tiles of 16 lines of 16 words. They are spelt out because GCC's
// intrinsics do not tell the compiler which memory they touch.
#pragma once

namespace regard::cpu::REGARD_ISA::amx {

inline constexpr int kSide = 16;

/// A thread's tiles are its own while this lives.
class Session {
 public:
  Session() {
    struct alignas(64) Shapes {
      std::uint8_t palette = 1;
      std::uint8_t reserved[15]{};
      std::uint16_t line_bytes[16]{64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t lines[16]{kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
    };
    static constexpr Shapes kShapes;
    asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  ~Session() { asm volatile("tilerelease"); }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
};

template <int kTile>
void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

/// A pitch counts words.
template <int kTile>
void load(const float* from, std::ptrdiff_t pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTile) : "memory");
}

template <int kTile>
void store(float* to, std::ptrdiff_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(pitch), "i"(kTile) : "memory");
}

/// sums[i][j] += the dot products of the bfloat16 pairs a[i][step] and b[step][j].
template <int kSums, int kA, int kB>
void accumulate() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace regard::cpu::REGARD_ISA::amx
