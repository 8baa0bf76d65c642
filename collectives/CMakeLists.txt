# What modules need too.
add_library(convoy_arithmetic STATIC carried/direct.c reduce.c)
target_link_libraries(convoy_arithmetic PUBLIC convoy_base)

# One source, built for each instruction set. Fused multiply-adds would round differently between them.
function(add_kernel source variant)
  set(name ${source}_${variant})
  add_library(${name} OBJECT ${source}.c)
  target_compile_definitions(${name} PRIVATE KERNEL_NAME=${name})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-trapping-math ${ARGN})
  target_link_libraries(${name} PRIVATE convoy_base)
  target_sources(convoy_arithmetic PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

foreach(source reduce_floats host_kernels)
  add_kernel(${source} portable -Wno-psabi)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_kernel(${source} avx2 -mavx2 -mf16c)
  endif()
endforeach()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_kernel(reduce_floats avx512 -mavx512f -mavx512dq)
endif()
set_source_files_properties(reduce.c PROPERTIES COMPILE_OPTIONS -O3)

add_library(convoy_collectives STATIC backend.c collective.c layer.c module.c
                                      carried/backends.c carried/group.c carried/worker.c
                                      compress/layer.c device/device.c device/memory.c device/staged.c
                                      socket/connect.c socket/mesh.c socket/ring.c socket/schedule.c
                                      socket/transfer.c)
target_link_libraries(convoy_collectives PUBLIC convoy_arithmetic convoy_transport ${CMAKE_DL_LIBS})

function(add_module name)
  add_library(convoy-${name} MODULE ${ARGN})
  target_link_libraries(convoy-${name} PRIVATE convoy_arithmetic)
  target_link_options(convoy-${name} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map
                                             LINKER:--as-needed)
  set_property(GLOBAL APPEND PROPERTY CONVOY_MODULES convoy-${name})
endfunction()

if(GLOO_LIBRARY)
  add_module(gloo gloo/carrier.c gloo/shim.cc)
  target_include_directories(convoy-gloo SYSTEM PRIVATE ${GLOO_INCLUDE_DIR} gloo/missing)
  target_link_libraries(convoy-gloo PRIVATE ${GLOO_LIBRARY})
endif()

if(CUDAToolkit_FOUND)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  add_custom_command(
    OUTPUT ${image}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -arch=all-major --fmad=false --Werror all-warnings
            -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/device/kernels.cu
    DEPENDS device/kernels.cu device/kernels.h compress/codec.h outer.h scalar.h)
  add_module(cuda device/cuda.c)
  set_source_files_properties(device/cuda.c PROPERTIES OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS KERNEL_IMAGE="${image}")
  target_link_libraries(convoy-cuda PRIVATE CUDA::cuda_driver)
  # It is linked against the toolkit's stub, which must not be found in the driver's place.
  set_target_properties(convoy-cuda PROPERTIES SKIP_BUILD_RPATH ON)
endif()

if(NCCL_LIBRARY)
  add_module(nccl nccl/carrier.c nccl/communicator.c)
  target_include_directories(convoy-nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(convoy-nccl PRIVATE ${NCCL_LIBRARY})
  set_target_properties(convoy-nccl PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
