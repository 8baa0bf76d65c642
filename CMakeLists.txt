cmake_minimum_required(VERSION 3.25)
project(Convoy VERSION 0.1.0 DESCRIPTION "A fault-tolerant training runtime" LANGUAGES C)

option(CONVOY_DEVELOPER "Build the examples, tests and benchmarks too, with warnings as errors" OFF)
set(CONVOY_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
# Assertions guard our own invariants and cost nothing measurable, so they stay on.
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g")
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -g")
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
include(GNUInstallDirs)

add_compile_definitions(_GNU_SOURCE CONVOY_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wshadow -Wformat=2 -Wvla
                    $<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes> $<$<COMPILE_LANGUAGE:C>:-Wmissing-prototypes>
                    -Wno-missing-field-initializers $<$<BOOL:${CONVOY_DEVELOPER}>:-Werror>)
if(CONVOY_SANITIZE)
  add_compile_options(-fsanitize=${CONVOY_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${CONVOY_SANITIZE})
endif()

include(cmake/Dependencies.cmake)

# Each layer depends only on those before it.
foreach(layer base transport collectives checkpoint lighthouse manager training cli)
  add_subdirectory(${layer})
endforeach()

get_property(modules GLOBAL PROPERTY CONVOY_MODULES)
include(cmake/Library.cmake)
include(cmake/Install.cmake)

if(SKBUILD OR CONVOY_DEVELOPER)
  add_subdirectory(python)
endif()

if(CONVOY_DEVELOPER)
  enable_testing()
  pkg_check_modules(openblas REQUIRED IMPORTED_TARGET openblas zlib)
  # Tests have the library linked in, and so look for its modules in their own folder.
  file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  foreach(module ${modules})
    file(CREATE_LINK ../lib/lib${module}.so ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/lib${module}.so SYMBOLIC)
  endforeach()
  add_subdirectory(examples)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
