target_sources(regard PRIVATE
  attention.cpp
  backends/reference/backend.cpp
  core/arguments.cpp
  core/callers_form.cpp
  core/capabilities.cpp
  core/config.cpp
  core/devices.cpp
  core/indices.cpp
  core/interrupt.cpp
  core/magnitudes.cpp
  core/merge.cpp
  core/new_tokens.cpp
  core/notices.cpp
  core/parallel.cpp
  core/plan.cpp
  core/request.cpp
  core/rotary.cpp
  core/sizes.cpp
  core/snapshot.cpp
  core/strides.cpp
  core/tensor.cpp
  core/tensors.cpp
  core/text.cpp
  core/version.cpp
  core/write_kv.cpp
  gpu/host/chooser.cpp
  gpu/host/cost.cpp
  platform/cpu/append.cpp
  platform/cpu/merge.cpp
  platform/cpu/platform.cpp
  platform/cpu/rotary.cpp
  platform/cpu/write_kv.cpp
  platform/described_gpu.cpp
  platform/orders.cpp
  platform/platform.cpp
  plugin/backend.cpp
  plugin/library.cpp
  plugin/loader.cpp
  plugin/platform.cpp
  plugin/request.cpp
  plugin/staging.cpp
  select/advice.cpp
  select/candidates.cpp
  select/names.cpp
  select/profile.cpp
  select/profile_file.cpp
  select/profile_text.cpp
  select/registry.cpp
  select/report.cpp
  select/walk.cpp
)
target_link_libraries(regard PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(core/version.cpp TARGET_DIRECTORY regard
  PROPERTIES COMPILE_DEFINITIONS REGARD_VERSION="${PROJECT_VERSION}")
add_subdirectory(backends/cpu)
add_subdirectory(backends/cuda)
add_subdirectory(backends/cudnn)
add_subdirectory(backends/hopper)
add_subdirectory(measure)

if(REGARD_WITH_CUDA)
  target_sources(regard PRIVATE
    gpu/host/context.cpp
    gpu/host/counters.cu
    gpu/host/passes.cu
    gpu/host/schedule_maker.cu
    platform/cuda/append.cu
    platform/cuda/fence.cpp
    platform/cuda/merge.cu
    platform/cuda/platform.cpp
    platform/cuda/rotary.cu
    platform/cuda/sampler.cpp
    platform/cuda/weights.cu
    platform/cuda/write_kv.cu
  )
  target_link_libraries(regard PRIVATE CUDA::cudart_static)
endif()
