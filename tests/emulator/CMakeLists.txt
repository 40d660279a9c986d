# A second libraggedmm.so: the library's own host code, with its kernels compiled for the emulator.
find_package(Boost 1.74 QUIET CONFIG COMPONENTS context)
if(NOT TARGET Boost::context)
  message(STATUS "raggedmm: Boost.Context was not found, so the emulator is not built")
  return()
endif()

set(CMAKE_CXX_VISIBILITY_PRESET default)  # for kernels that tests compile later
file(GLOB machine_sources CONFIGURE_DEPENDS machine/*.cpp)
add_library(emulator SHARED EXCLUDE_FROM_ALL ${machine_sources})
set_target_properties(emulator PROPERTIES OUTPUT_NAME raggedmm)
target_include_directories(emulator PRIVATE .)
target_compile_options(emulator PRIVATE ${warnings} -fno-strict-aliasing -fno-semantic-interposition)
target_link_options(emulator PRIVATE "LINKER:--no-undefined" "LINKER:-Bsymbolic"
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_libraries(emulator PRIVATE emulated_kernels raggedmm_api raggedmm_gpu_steps raggedmm_gpu Boost::context)

set(kernel_sources "")
foreach(family IN LISTS kernel_families)
  list(APPEND kernel_sources "$<TARGET_PROPERTY:${family}_kernels,SOURCES>")
  get_target_property(sources ${family}_kernels SOURCES)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
endforeach()
add_library(emulated_kernels OBJECT EXCLUDE_FROM_ALL ${kernel_sources})
target_include_directories(emulated_kernels PRIVATE . "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/include")
target_compile_options(emulated_kernels PRIVATE -O1 -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off -Wno-psabi)
target_precompile_headers(emulated_kernels PRIVATE kernels/isa/tma.cuh <algorithm> <cmath> <variant>)
