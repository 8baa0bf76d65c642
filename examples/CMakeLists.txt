add_executable(train-fashion fashion/dataset.c fashion/mlp.c fashion/train.c)
target_compile_options(train-fashion PRIVATE -O3 -ffp-contract=off)
target_link_libraries(train-fashion PRIVATE Convoy::convoy PkgConfig::openblas m)

add_executable(minimal minimal.c)
target_link_libraries(minimal PRIVATE Convoy::convoy)

if(TARGET CUDA::cublas)
  add_executable(train-cuda cuda/train.c)
  target_link_libraries(train-cuda PRIVATE Convoy::convoy CUDA::cudart CUDA::cublas m)
endif()
