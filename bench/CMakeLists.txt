add_executable(measure measure.c raw.c)
target_link_libraries(measure Convoy::convoy convoy_transport)
