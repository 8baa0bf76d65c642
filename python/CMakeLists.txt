# cffi reads the public headers, without what only a C compiler understands.
set(declarations "")
foreach(name types collectives buckets data diloco graph schedule shards pipeline state convoy)
  set(header ${PROJECT_SOURCE_DIR}/include/convoy/${name}.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  file(READ ${header} text)
  string(REGEX REPLACE "#ifdef __cplusplus\n[^\n]*\n#endif|#(ifndef|include|endif|define CONVOY_[A-Z]+_H\n)[^\n]*" ""
                       text "${text}")
  string(APPEND declarations "${text}")
endforeach()
file(GENERATE OUTPUT convoy/api.h CONTENT "${declarations}")

if(SKBUILD)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/convoy/api.h DESTINATION convoy COMPONENT wheel)
  install(PROGRAMS $<TARGET_FILE:convoy_cli> DESTINATION convoy COMPONENT wheel)
  install(PROGRAMS $<TARGET_FILE:convoy> DESTINATION convoy RENAME libconvoy.so COMPONENT wheel)
  if(modules)
    install(TARGETS ${modules} LIBRARY DESTINATION convoy COMPONENT wheel)
  endif()
  return()
endif()

# The same package out of links, so that PYTHONPATH=build/python runs the checkout.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/convoy)
file(GLOB parts CONFIGURE_DEPENDS convoy/*.py convoy/torch)
foreach(part ${parts} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libconvoy.so ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/convoy)
  cmake_path(GET part FILENAME name)
  file(CREATE_LINK ${part} ${CMAKE_CURRENT_BINARY_DIR}/convoy/${name} SYMBOLIC)
endforeach()
