include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Convoy)

install(TARGETS convoy_cli)
install(TARGETS convoy EXPORT Convoy INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(modules)
  install(TARGETS ${modules} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
install(DIRECTORY include/convoy TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/convoy)

install(EXPORT Convoy NAMESPACE Convoy:: FILE ConvoyConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(ConvoyConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ConvoyConfigVersion.cmake DESTINATION ${package_folder})

# Relative to the file itself, so that `cmake --install --prefix` and a moved tree both work.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/convoy.pc.in convoy.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/convoy.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
