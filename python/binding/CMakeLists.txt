find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  call.cpp launches.cpp layer.cpp loading.cpp module.cpp product.cpp pytorch.cpp quantize.cpp route.cpp tables.cpp tensor_view.cpp)
# For the tables of formats, activations and variants, which are headers.
target_include_directories(_native PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE raggedmm)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS _native raggedmm LIBRARY DESTINATION raggedmm)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include" DESTINATION raggedmm)
