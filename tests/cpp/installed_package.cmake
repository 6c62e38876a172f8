# Installs the C++ package to a fresh prefix, then builds the examples against it and runs them.
file(REMOVE_RECURSE ${SCRATCH})
execute_process(
  COMMAND ${CMAKE_COMMAND} --install ${BUILD} --config ${CONFIG} --prefix ${SCRATCH}/prefix
    --component Unspecified
  COMMAND_ERROR_IS_FATAL ANY)
execute_process(
  COMMAND ${CMAKE_CTEST_COMMAND} --build-config ${CONFIG}
    --build-and-test ${EXAMPLE} ${SCRATCH}/build
    --build-generator ${GENERATOR} --build-makeprogram ${MAKE_PROGRAM}
    --build-options -DCMAKE_PREFIX_PATH=${SCRATCH}/prefix -DCMAKE_CXX_COMPILER=${COMPILER}
      "-DCMAKE_CXX_FLAGS=${FLAGS}" -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=${CPU_ONLY}
      # A Regard that is installed elsewhere must not stand in for this one.
      -DCMAKE_FIND_ROOT_PATH=${SCRATCH}/prefix -DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY
    --test-command ${CMAKE_CTEST_COMMAND} --output-on-failure --no-tests=error
  COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE ${SCRATCH})
