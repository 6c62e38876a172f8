# A plugin needs regard/plugin.h and nothing else of Regard's:
#   cmake -B build -DREGARD_INCLUDE_DIR=... && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(regard_example_plugin LANGUAGES C)

find_path(REGARD_INCLUDE_DIR regard/plugin.h HINTS ${PROJECT_SOURCE_DIR}/../../include REQUIRED)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_library(example_plugin MODULE attention.c device.c plugin.c)
set_target_properties(example_plugin PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(example_plugin PRIVATE ${REGARD_INCLUDE_DIR})
target_link_libraries(example_plugin PRIVATE m)
