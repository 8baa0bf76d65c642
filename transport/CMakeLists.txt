add_custom_command(
  OUTPUT convoy.pb-c.c convoy.pb-c.h
  COMMAND ${PROTOC_C} --c_out=. -I${CMAKE_CURRENT_SOURCE_DIR} -I${PROTO_INCLUDE_DIR} convoy.proto
  DEPENDS convoy.proto)

add_library(convoy_transport STATIC address.c fork_guard.c http_client.c http_server.c rpc.c tcp.c wire.c
                                    convoy.pb-c.c)
target_include_directories(convoy_transport SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(convoy_transport PUBLIC convoy_base PkgConfig::libprotobuf-c
                                       PRIVATE grpc_static PkgConfig::libcurl PkgConfig::libmicrohttpd)
