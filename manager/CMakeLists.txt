add_library(convoy_manager STATIC control.c deal.c drive.c future.c heal.c issue.c lane.c loop.c manager.c
                                  options.c plan.c solo.c state.c step.c)
target_link_libraries(convoy_manager PUBLIC convoy_collectives convoy_checkpoint)

# The library that users link. It exports the public API and nothing else.
add_library(convoy SHARED $<TARGET_OBJECTS:convoy_manager>)
add_library(Convoy::convoy ALIAS convoy)
target_link_libraries(convoy PRIVATE convoy_collectives convoy_checkpoint)
target_include_directories(convoy INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# gRPC's threads may outlive the last manager, so the library is never unloaded.
target_link_options(convoy PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(convoy PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                                        LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
