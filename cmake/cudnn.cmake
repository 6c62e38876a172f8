# Sets REGARD_WITH_CUDNN. Only headers are needed: the library is loaded at run time.
set(REGARD_WITH_CUDNN OFF)
option(REGARD_CUDNN "Build the cudnn backend where its headers are found" ON)

if(REGARD_WITH_CUDA AND REGARD_CUDNN)
  # The headers may be in Python packages; pip's isolated builds put those on sys.path.
  find_package(Python QUIET COMPONENTS Interpreter)
  set(package_dirs "")
  if(Python_Interpreter_FOUND)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';')"
      OUTPUT_VARIABLE package_dirs OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
  # A path kept from an earlier isolated build no longer exists.
  foreach(found REGARD_CUDNN_FRONTEND_INCLUDE_DIR REGARD_CUDNN_INCLUDE_DIR)
    if(NOT EXISTS "${${found}}")
      unset(${found} CACHE)
    endif()
  endforeach()
  find_path(REGARD_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h
    HINTS ${package_dirs} PATH_SUFFIXES include)
  find_path(REGARD_CUDNN_INCLUDE_DIR cudnn_graph.h
    HINTS ${CUDAToolkit_INCLUDE_DIRS} ${package_dirs} PATH_SUFFIXES nvidia/cudnn/include)
  find_path(REGARD_NVRTC_INCLUDE_DIR nvrtc.h HINTS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)

  if(REGARD_CUDNN_FRONTEND_INCLUDE_DIR AND REGARD_CUDNN_INCLUDE_DIR AND REGARD_NVRTC_INCLUDE_DIR)
    set(REGARD_WITH_CUDNN ON)
  else()
    message(WARNING "The cudnn backend will be unavailable. It needs cudnn_frontend.h "
      "(nvidia-cudnn-frontend), cuDNN 9's headers (nvidia-cudnn-cu13) and the toolkit's nvrtc.h.")
  endif()
endif()
