add_library(convoy_collectives STATIC backend.c collective.c reduce.c socket/connect.c socket/mesh.c
                                      socket/schedule.c socket/transfer.c)
target_link_libraries(convoy_collectives PUBLIC convoy_transport)

# One source, built for each instruction set. Fused multiply-adds would round differently between them.
function(add_kernel name)
  add_library(${name} OBJECT reduce_floats.c)
  target_compile_definitions(${name} PRIVATE KERNEL_NAME=${name})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off ${ARGN})
  target_link_libraries(${name} PRIVATE convoy_base)
  target_sources(convoy_collectives PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_kernel(reduce_floats_portable -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_kernel(reduce_floats_avx2 -mavx2 -mf16c)
endif()
set_source_files_properties(reduce.c PROPERTIES COMPILE_OPTIONS -O3)
