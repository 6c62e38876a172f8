# The last component is set, and the stable ABI used, if the wheel asks for that with `py-api`.
find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

# Optimised for size, which is nanobind's default, a call takes microseconds longer.
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE STABLE_ABI
  bindings/arrays.cpp
  bindings/call.cpp
  bindings/capabilities.cpp
  bindings/config.cpp
  bindings/cudnn.cpp
  bindings/in_flight.cpp
  bindings/layer.cpp
  bindings/loans.cpp
  bindings/measure.cpp
  bindings/module.cpp
  bindings/operations.cpp
  bindings/options.cpp
  bindings/outline.cpp
  bindings/plan.cpp
  bindings/plugins.cpp
  bindings/python_backend.cpp
  bindings/selection.cpp
  bindings/tiles.cpp
  bindings/torch_memory.cpp
  bindings/values.cpp
  bindings/workspace.cpp
  bindings/xla.cpp
)
target_link_libraries(_core PRIVATE regard regard_internal)
target_precompile_headers(_core PRIVATE <nanobind/nanobind.h> ${standard_headers})
set_target_properties(_core regard PROPERTIES INSTALL_RPATH "$ORIGIN")

# The wheel is this component alone. A plain `cmake --install` installs the C++ package instead.
set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS _core LIBRARY DESTINATION regard ${in_wheel})
if(REGARD_BUNDLE_OPENMP)
  # Under its own name, so that a process with PyTorch's copy too has one pool of threads.
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} openmp)
  install(PROGRAMS ${openmp} DESTINATION regard RENAME libgomp.so.1 ${in_wheel})
endif()

# The C++ package, laid out so that the Python package's folder is its prefix.
install(TARGETS regard LIBRARY DESTINATION regard ${in_wheel})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION regard ${in_wheel})
install(FILES regardConfig.cmake ${PROJECT_BINARY_DIR}/regardConfigVersion.cmake
  DESTINATION regard/cmake ${in_wheel})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/tests/python/conformance/ DESTINATION regard/_conformance
  COMPONENT python EXCLUDE_FROM_ALL FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
