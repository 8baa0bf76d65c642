add_library(convoy_training STATIC sampler.c)
target_link_libraries(convoy_training PUBLIC convoy_manager)
