add_test(NAME example_builds_against_the_installed_package
  COMMAND ${CMAKE_COMMAND}
    -DBUILD=${PROJECT_BINARY_DIR}
    -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
    -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/installed_package
    -DCONFIG=$<CONFIG>
    -DCPU_ONLY=$<NOT:$<BOOL:${REGARD_WITH_CUDA}>>
    -DCOMPILER=${CMAKE_CXX_COMPILER}
    "-DFLAGS=${CMAKE_CXX_FLAGS}"
    "-DGENERATOR=${CMAKE_GENERATOR}"
    -DMAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)

add_subdirectory(abi)

set(REGARD_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, for a target that has no library of it")
if(REGARD_GTEST_SOURCE)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${REGARD_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest)
endif()
if(NOT TARGET GTest::gtest_main)
  set(why "GoogleTest was not found; install it (libgtest-dev on Debian) or set GTest_ROOT")
  message(WARNING "The C++ unit tests are skipped: ${why}.")
  add_test(NAME unit_tests_need_googletest COMMAND ${CMAKE_COMMAND} -E echo "${why}")
  set_tests_properties(unit_tests_need_googletest PROPERTIES SKIP_REGULAR_EXPRESSION "not found")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(regard_tests ${sources})
target_link_libraries(regard_tests PRIVATE regard regard_internal GTest::gtest_main)

# A program of its own, since it replaces `operator new`.
add_executable(out_of_memory_tests out_of_memory.cpp)
target_link_libraries(out_of_memory_tests PRIVATE regard regard_internal GTest::gtest_main)

include(GoogleTest)
foreach(program regard_tests out_of_memory_tests)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS unit)
endforeach()
