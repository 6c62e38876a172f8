#include "outline/outline.hpp"

#include <cstring>

#include "outline/drawing.hpp"

namespace regard::outline {

void draw(const Source& source, const Outline& outline, Stream stream) {
  const Drawing drawing{source, outline};
  if constexpr (REGARD_WITH_CUDA != 0) {
    if (outline.blind.device.type == DeviceType::cuda) return launch_draw(drawing, stream);
  }
  for (std::int64_t entry = 0; entry < drawing.entries(); ++entry) drawing.draw(entry);
}

void clear_blind_rows(const TensorView& out, const TensorView& blind, Stream stream) {
  if constexpr (REGARD_WITH_CUDA != 0) {
    if (out.device.type == DeviceType::cuda) return launch_clear(out, blind, stream);
  }
  for (std::int64_t row = 0; row < blind.shape[0]; ++row) {
    if (*blind.at(row) != std::byte{0})
      std::memset(out.at(row), 0, out.shape[1] * size_of(out.dtype));
  }
}

}  // namespace regard::outline
