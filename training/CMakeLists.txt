add_library(convoy_training STATIC buckets.c diloco.c sampler.c)
target_link_libraries(convoy_training PUBLIC convoy_manager)
