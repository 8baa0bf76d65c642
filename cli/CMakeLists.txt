add_executable(convoy_cli ask.c checkpoint.c child.c lighthouse.c main.c run.c schedule.c status.c
                          supervise.c sweep.c)
target_link_libraries(convoy_cli PRIVATE convoy_lighthouse convoy_training)
set_target_properties(convoy_cli PROPERTIES OUTPUT_NAME convoy)
