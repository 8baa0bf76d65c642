add_library(convoy_base STATIC alloc.c error.c file.c log.c log_relay.c secret.c tag.c team.c tensor.c text.c
                        thread.c token.c)
target_include_directories(convoy_base PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(convoy_base PUBLIC Threads::Threads PkgConfig::jansson PkgConfig::libxxhash
                                         PkgConfig::libcrypto m)
