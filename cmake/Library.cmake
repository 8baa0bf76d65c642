# The library that users link. It exports the public API and nothing else.
add_library(convoy SHARED $<TARGET_OBJECTS:convoy_manager> $<TARGET_OBJECTS:convoy_training>)
add_library(Convoy::convoy ALIAS convoy)
target_link_libraries(convoy PRIVATE convoy_collectives convoy_checkpoint)
target_include_directories(convoy INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
if(modules)
  add_dependencies(convoy ${modules})
endif()
# gRPC's threads may outlive the last manager, so the library is never unloaded.
target_link_options(convoy PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(convoy PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                                        LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
