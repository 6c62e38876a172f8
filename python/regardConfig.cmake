# find_package(regard), for the copy of the library in the Python package.
if(NOT TARGET regard::regard)
  get_filename_component(_regard_prefix "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
  add_library(regard::regard SHARED IMPORTED)
  set_target_properties(regard::regard PROPERTIES
    IMPORTED_LOCATION "${_regard_prefix}/libregard.so"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_INCLUDE_DIRECTORIES "${_regard_prefix}/include")
  unset(_regard_prefix)
endif()
