target_sources(regard PRIVATE backend.cpp)

if(REGARD_WITH_CUDA)
  target_sources(regard PRIVATE floats.cu launch.cu)
  set(tensor_core_architectures ${REGARD_CUDA_ARCHITECTURES})
  list(FILTER tensor_core_architectures EXCLUDE REGEX "^75")
  if(NOT tensor_core_architectures)
    set(tensor_core_architectures 80-virtual)
  endif()
  regard_add_kernels(regard_cuda
    ARCHITECTURES ${tensor_core_architectures}
    SOURCES bfloat16.cu float16.cu float32.cu
    OPTIONS -Xptxas=--warn-on-spills
  )
endif()
