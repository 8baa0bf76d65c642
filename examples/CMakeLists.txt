add_library(fashion STATIC fashion/dataset.c fashion/mlp.c)
target_compile_options(fashion PUBLIC -O3 -ffp-contract=off)
target_link_libraries(fashion PUBLIC Convoy::convoy PkgConfig::openblas m)

add_executable(train-fashion fashion/train.c)
target_link_libraries(train-fashion PRIVATE fashion)

add_executable(train-pipelined fashion/train_pipelined.c)
target_link_libraries(train-pipelined PRIVATE fashion)

add_executable(minimal minimal.c)
target_link_libraries(minimal PRIVATE Convoy::convoy)

if(TARGET CUDA::cublas)
  add_executable(train-cuda cuda/train.c)
  target_link_libraries(train-cuda PRIVATE Convoy::convoy CUDA::cudart CUDA::cublas m)
endif()
