pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

function(add_unit_test name)
  add_executable(test-${name} unit/${name}.c)
  target_link_libraries(test-${name} convoy_training convoy_lighthouse PkgConfig::cmocka)
  add_test(NAME ${name} COMMAND test-${name} ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT TSAN_OPTIONS=ignore_noninstrumented_modules=1)
endfunction()

add_unit_test(api)
add_unit_test(conformance socket)
add_unit_test(kernels)
add_unit_test(snapshots)

add_library(simulator OBJECT sim/engine.c sim/main.c sim/network.c sim/process.c sim/promises.c)
target_link_libraries(simulator PUBLIC convoy_manager)
add_executable(simulate)
target_link_libraries(simulate simulator convoy_lighthouse)

get_target_property(rules convoy_lighthouse SOURCES)
list(TRANSFORM rules PREPEND ${PROJECT_SOURCE_DIR}/lighthouse/)
add_executable(simulate-mutant ${rules})
target_compile_options(simulate-mutant PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/sim/steps_for_tags.h)
target_link_libraries(simulate-mutant simulator)
set_target_properties(simulate-mutant PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
if(CONVOY_SANITIZE)
  add_test(NAME simulate COMMAND simulate 1 300)
else()
  add_test(NAME simulate COMMAND simulate 1 5000)
  add_test(NAME simulator_catches_step_numbers_for_tags COMMAND simulate-mutant 1 50000)
  set_tests_properties(simulator_catches_step_numbers_for_tags PROPERTIES
                       PASS_REGULAR_EXPRESSION "violation: (one state|each batch once)")
endif()

add_executable(worker support/faults.c support/worker.c)
target_link_libraries(worker convoy_training)
target_link_options(worker PRIVATE LINKER:--wrap=backend_find,--wrap=http_server_start,--wrap=snapshot_fetch
                                   LINKER:--wrap=snapshot_server_publish)
