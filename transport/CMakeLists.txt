foreach(name convoy torchft)
  add_custom_command(
    OUTPUT ${name}.pb-c.c ${name}.pb-c.h
    COMMAND ${PROTOC_C} --c_out=. -I${CMAKE_CURRENT_SOURCE_DIR} -I${PROTO_INCLUDE_DIR} ${name}.proto
    DEPENDS ${name}.proto)
endforeach()

add_library(convoy_transport STATIC address.c doorman.c fork_guard.c http_client.c http_server.c local.c rpc.c
                             rpc_client.c rpc_server.c tcp.c tls.c wire.c convoy.pb-c.c torchft.pb-c.c)
target_include_directories(convoy_transport SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(convoy_transport PUBLIC convoy_base PkgConfig::libprotobuf-c
                                       PRIVATE grpc_static PkgConfig::libcurl PkgConfig::libmicrohttpd)
target_link_options(convoy_transport PUBLIC LINKER:--wrap=accept4) # See doorman.h.
