add_library(convoy_checkpoint STATIC copy.c fetch.c read.c serve.c snapshot.c write.c)
target_link_libraries(convoy_checkpoint PUBLIC convoy_transport)
