add_library(convoy_lighthouse STATIC adopt.c blame.c boundary.c model.c orders.c quorum.c roll.c service.c
                                     settings.c status.c verdict.c watch.c)
target_link_libraries(convoy_lighthouse PUBLIC convoy_transport)
