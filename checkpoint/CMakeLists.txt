add_library(convoy_checkpoint STATIC copy.c digest.c export.c fetch.c load.c manifest.c read.c save.c serve.c
                              snapshot.c store.c write.c)
target_link_libraries(convoy_checkpoint PUBLIC convoy_collectives)
