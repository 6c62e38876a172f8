include(${PROJECT_SOURCE_DIR}/cmake/cudnn.cmake)

target_sources(regard PRIVATE backend.cpp graph_key.cpp library.cpp warm.cpp)
set_source_files_properties(backend.cpp TARGET_DIRECTORY regard PROPERTIES
  COMPILE_DEFINITIONS REGARD_WITH_CUDNN=$<BOOL:${REGARD_WITH_CUDNN}>)

if(REGARD_WITH_CUDNN)
  target_sources(regard PRIVATE bias.cu overflow.cu plan.cu slots.cu $<TARGET_OBJECTS:regard_cudnn_graph>)

  add_library(regard_cudnn_graph OBJECT graph.cpp)
  target_link_libraries(regard_cudnn_graph PRIVATE regard_internal CUDA::toolkit)
  target_include_directories(regard_cudnn_graph SYSTEM PRIVATE
    ${REGARD_CUDNN_FRONTEND_INCLUDE_DIR} ${REGARD_CUDNN_INCLUDE_DIR})
  target_compile_definitions(regard_cudnn_graph PRIVATE
    NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
  # PyTorch embeds another version of the frontend, whose symbols must not meet these.
  set_target_properties(regard_cudnn_graph PROPERTIES CXX_VISIBILITY_PRESET hidden)
  # Nearly all of it runs only while a plan is built, and higher levels are far slower to compile.
  target_compile_options(regard_cudnn_graph PRIVATE -O1)
endif()
