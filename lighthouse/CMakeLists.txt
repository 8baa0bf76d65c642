add_library(convoy_lighthouse STATIC adopt.c audit.c blame.c boundary.c model.c orders.c quorum.c restore.c roll.c
                                     service.c settings.c status.c verdict.c watch.c)
target_link_libraries(convoy_lighthouse PUBLIC convoy_transport)
