find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  eager.cpp launches.cpp layer.cpp module.cpp quantize.cpp tensor_view.cpp)
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE raggedmm)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS _native raggedmm LIBRARY DESTINATION raggedmm)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include" DESTINATION raggedmm)
