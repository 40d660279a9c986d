# Installs the library for C and C++ users, who then call find_package(raggedmm).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/raggedmm")
install(TARGETS raggedmm EXPORT raggedmm INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/raggedmm TYPE INCLUDE)
install(EXPORT raggedmm NAMESPACE raggedmm:: FILE raggedmmConfig.cmake DESTINATION "${package_folder}")
write_basic_package_version_file(raggedmmConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/raggedmmConfigVersion.cmake" DESTINATION "${package_folder}")
