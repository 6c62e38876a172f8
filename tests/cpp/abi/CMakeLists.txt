# A plugin of the first ABI, loaded by a later host: this tree with one more feature patched in.
set(later ${CMAKE_CURRENT_BINARY_DIR}/later)

# Copies a file of this tree with each of the (old, new) pairs applied. @ stands for a semicolon.
function(patch_for_later_host path)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${path})
  file(READ ${PROJECT_SOURCE_DIR}/${path} text)
  string(REPLACE ";" "@" text "${text}")
  while(ARGN)
    list(POP_FRONT ARGN old new)
    string(FIND "${text}" "${old}" place)
    if(place EQUAL -1)
      message(FATAL_ERROR "${path} no longer holds '${old}'; update ${CMAKE_CURRENT_LIST_FILE}")
    endif()
    string(REPLACE "${old}" "${new}" text "${text}")
  endwhile()
  string(REPLACE "@" ";" text "${text}")
  file(GENERATE OUTPUT ${later}/${path} CONTENT "${text}")
endfunction()

patch_for_later_host(include/regard/config.hpp
  "  bool vision = false@" "  bool has_future = false@ bool vision = false@"
  "causal, vision," "causal, has_future, vision,"
  "  visit(\"vision\"" "  visit(\"has_future\", has_future)@ visit(\"vision\"")
patch_for_later_host(include/regard/capabilities.hpp
  "\n}@\n\nstd::string_view name_of(Feature" "\nfuture}@ std::string_view name_of(Feature")
patch_for_later_host(src/core/capabilities.cpp
  "FeatureRow, 17>" "FeatureRow, 18>"
  "}}@\n\nconstexpr bool" "{Feature::future, \"future\", \"the future\", flag<&Config::has_future>}}}@ constexpr bool")
patch_for_later_host(include/regard/plugin.h
  "  REGARD_FEATURE_COUNT\n}" "  REGARD_FEATURE_FUTURE, REGARD_FEATURE_COUNT\n}"
  "} Regard" "  uint64_t added_later@ } Regard")

file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/core/*.cpp
  ${PROJECT_SOURCE_DIR}/src/platform/*.cpp ${PROJECT_SOURCE_DIR}/src/plugin/*.cpp
  ${PROJECT_SOURCE_DIR}/src/select/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(capabilities|callers_form|merge|rotary|staging|write_kv)\\.cpp")
file(GLOB cpu_platform CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/platform/cpu/*.cpp)
add_executable(later_host
  later_host.cpp ${later}/src/core/capabilities.cpp ${sources} ${cpu_platform})
target_include_directories(later_host PRIVATE
  ${later}/include ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(later_host PRIVATE REGARD_WITH_CUDA=0 REGARD_VERSION="later")
target_compile_options(later_host PRIVATE -O0)
target_precompile_headers(later_host PRIVATE <algorithm> <filesystem> <fstream> <functional> <map>
  <memory> <mutex> <sstream> <vector>)
target_link_libraries(later_host PRIVATE ${CMAKE_DL_LIBS} OpenMP::OpenMP_CXX)

add_library(greedy_plugin MODULE greedy_plugin.cpp)
target_include_directories(greedy_plugin PRIVATE first)

set(example ${CMAKE_CURRENT_BINARY_DIR}/example)
add_test(NAME plugins_of_the_first_abi_work_in_a_later_host
  COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/plugin ${example}
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
    --build-options -DREGARD_INCLUDE_DIR=${CMAKE_CURRENT_SOURCE_DIR}/first
    --test-command $<TARGET_FILE:later_host> ${example}/libexample_plugin.so
      $<TARGET_FILE:greedy_plugin>)
