# The package behind find_package(regard).
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/regard)

install(TARGETS regard EXPORT regard)
install(DIRECTORY include/regard TYPE INCLUDE)
install(EXPORT regard NAMESPACE regard:: FILE regardConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(regardConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/regardConfigVersion.cmake DESTINATION ${package_dir})
