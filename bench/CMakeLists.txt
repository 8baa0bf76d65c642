add_executable(measure measure.c raw.c)
target_link_libraries(measure Convoy::convoy convoy_transport)

if(NCCL_LIBRARY AND TARGET CUDA::cublas)
  add_executable(measure-gpu measure_gpu.c raw.c)
  target_include_directories(measure-gpu SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(measure-gpu convoy_manager CUDA::cudart CUDA::cublas ${NCCL_LIBRARY})
endif()

add_executable(load load.c)
target_link_libraries(load convoy_transport)

pkg_check_modules(nghttp2 REQUIRED IMPORTED_TARGET libnghttp2)
add_executable(load-torchft load_torchft.c)
target_link_libraries(load-torchft convoy_transport PkgConfig::nghttp2)
