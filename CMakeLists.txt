cmake_minimum_required(VERSION 3.25)
project(regard VERSION 0.2.0 LANGUAGES CXX)

set(REGARD_CUDA AUTO CACHE STRING "Build the GPU backends: ON, OFF, or AUTO where nvcc is found")
option(REGARD_HOPPER "With the GPU backends, build the kernels that only SM 9.0 runs" ON)
option(REGARD_BUNDLE_OPENMP "Put the OpenMP runtime in the Python package" OFF)
option(REGARD_PYTHON "Build the Python module" OFF)
option(REGARD_TESTS "Build the C++ tests and examples" OFF)
option(REGARD_FUZZ "Build the libFuzzer targets, with Clang" OFF)
option(REGARD_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include(GNUInstallDirs)
include(cmake/cuda.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# What every target built from this tree's own sources uses.
add_library(regard_internal INTERFACE)
target_include_directories(regard_internal INTERFACE include src)
target_compile_definitions(regard_internal INTERFACE REGARD_WITH_CUDA=$<BOOL:${REGARD_WITH_CUDA}>)
target_compile_options(regard_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${REGARD_WERROR}>:-Werror>>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${REGARD_WERROR}>>:--Werror=all-warnings>")

add_library(regard SHARED)
add_library(regard::regard ALIAS regard)
target_compile_features(regard PUBLIC cxx_std_20)
target_include_directories(regard PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(regard PRIVATE $<BUILD_INTERFACE:regard_internal> OpenMP::OpenMP_CXX)
# The static CUDA runtime stays private, so that it cannot meet a framework's copy.
target_link_options(regard PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions)
add_subdirectory(src)

# Most files are short, and would spend most of their time on these.
set(standard_headers algorithm filesystem functional map memory mutex optional span sstream vector)
list(TRANSFORM standard_headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
target_precompile_headers(regard PRIVATE ${standard_headers})

if(REGARD_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/install.cmake)
if(REGARD_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
if(REGARD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_executable(bench_selection bench/selection.cpp)
  target_link_libraries(bench_selection PRIVATE regard)
endif()
