# A project of its own, built against an installed Regard:
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build/example && build/example/ragged_attention
cmake_minimum_required(VERSION 3.25)
project(regard_example LANGUAGES CXX)

find_package(regard 0.1 REQUIRED)

add_executable(ragged_attention ragged_attention.cpp)
target_link_libraries(ragged_attention PRIVATE regard::regard)
