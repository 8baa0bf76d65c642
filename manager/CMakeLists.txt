add_library(convoy_manager STATIC audit.c control.c deal.c drive.c future.c heal.c issue.c lane.c loop.c
                           manager.c options.c plan.c restore.c save.c solo.c state.c state_list.c step.c
                           trace.c track.c vote.c)
target_link_libraries(convoy_manager PUBLIC convoy_collectives convoy_checkpoint)
