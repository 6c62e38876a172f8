# A project of its own, built against an installed Regard:
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build/example && ctest --test-dir build/example --verbose
cmake_minimum_required(VERSION 3.25)
project(regard_example LANGUAGES CXX)

find_package(regard 0.1 REQUIRED)
enable_testing()

add_executable(ragged_attention ragged_attention.cpp)
target_link_libraries(ragged_attention PRIVATE regard::regard)
add_test(NAME ragged_attention COMMAND ragged_attention)

# It has no kernels of its own, so the C++ compiler and the CUDA runtime are enough.
find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND)
  add_executable(continuous_batching continuous_batching.cpp)
  target_link_libraries(continuous_batching PRIVATE regard::regard CUDA::cudart_static)
  add_test(NAME continuous_batching COMMAND continuous_batching)
  set_tests_properties(continuous_batching PROPERTIES SKIP_RETURN_CODE 77)
endif()
