add_library(convoy_training STATIC buckets.c diloco.c graph.c pipeline.c pool.c sampler.c shards.c unshard.c
                                   schedule/check.c schedule/generate.c schedule/lower.c schedule/read.c
                                   schedule/schedule.c schedule/timeline.c)
target_link_libraries(convoy_training PUBLIC convoy_manager)
