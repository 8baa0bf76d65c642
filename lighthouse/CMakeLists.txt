add_library(convoy_rules STATIC adopt.c audit.c blame.c boundary.c history.c issue.c model.c orders.c quorum.c
                         restore.c roll.c settings.c status.c torchft.c verdict.c watch.c)
target_link_libraries(convoy_rules PUBLIC convoy_transport)

add_library(convoy_lighthouse STATIC metrics.c service.c web.c)
target_link_libraries(convoy_lighthouse PUBLIC convoy_rules)
set(dashboard ${CMAKE_CURRENT_SOURCE_DIR}/dashboard)
set_source_files_properties(web.c PROPERTIES COMPILE_DEFINITIONS DASHBOARD="${dashboard}" OBJECT_DEPENDS
                            "${dashboard}/body.html;${dashboard}/style.css;${dashboard}/script.js")
