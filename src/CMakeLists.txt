target_sources(regard PRIVATE
  attention.cpp
  backends/reference/backend.cpp
  core/arguments.cpp
  core/capabilities.cpp
  core/config.cpp
  core/indices.cpp
  core/merge.cpp
  core/plan.cpp
  core/request.cpp
  core/rotary.cpp
  core/strides.cpp
  core/tensor.cpp
  core/tensors.cpp
  core/write_kv.cpp
  platform/cpu.cpp
  platform/cpu_rotary.cpp
  platform/described_gpu.cpp
  platform/platform.cpp
  select/registry.cpp
  select/report.cpp
)
add_subdirectory(backends/cpu)
add_subdirectory(backends/cuda)
add_subdirectory(backends/cudnn)
add_subdirectory(backends/hopper)
add_subdirectory(measure)

if(REGARD_WITH_CUDA)
  target_sources(regard PRIVATE
    device/tickets.cu
    platform/cuda/merge.cu
    platform/cuda/platform.cpp
    platform/cuda/rotary.cu
    platform/cuda/write_kv.cu
  )
  target_link_libraries(regard PRIVATE CUDA::cudart_static)
endif()
