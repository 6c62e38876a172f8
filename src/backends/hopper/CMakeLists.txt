target_sources(regard PRIVATE backend.cpp)

if(REGARD_WITH_CUDA AND REGARD_HOPPER)
  set_source_files_properties(backend.cpp TARGET_DIRECTORY regard PROPERTIES
    COMPILE_DEFINITIONS REGARD_WITH_HOPPER)
  # A spill makes ptxas serialise every wgmma, which costs half as much again.
  regard_add_kernels(regard_hopper
    ARCHITECTURES 90a-real
    SOURCES bfloat16.cu direct.cu float16.cu launch.cu stager.cu tensor_map.cu
    OPTIONS -Xptxas=--warn-on-spills
  )
endif()
