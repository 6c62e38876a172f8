find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

# Optimised for size, which is nanobind's default, a call takes microseconds longer.
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE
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
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")

# The wheel is this component alone. A plain `cmake --install` installs the C++ package instead.
install(TARGETS _core regard LIBRARY DESTINATION regard COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/tests/python/conformance/ DESTINATION regard/_conformance
  COMPONENT python EXCLUDE_FROM_ALL FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
