cmake_minimum_required(VERSION 3.18)
project(tensorroll LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

option(TENSORROLL_SANITIZE "Build with AddressSanitizer and UBSan, for `make sanitize`" OFF)
set(OPTIMIZE -O3)
if(TENSORROLL_SANITIZE)
  set(OPTIMIZE -O1)
  add_compile_options(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_native cpu/module.cpp cpu/container_module.cpp cpu/operators_module.cpp cpu/operators.cpp cpu/plane_operator.cpp)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(cpu/operators.cpp cpu/plane_operator.cpp PROPERTIES COMPILE_OPTIONS ${OPTIMIZE})

# One build of the kernels an instruction set; the module picks among them at run time.
# Fused multiply-add stays off, so that all of them write the same bytes; only products may use it.
function(add_instruction_set name)
  add_library(kernels_${name} OBJECT cpu/kernels.cpp cpu/groups.cpp cpu/gemm.cpp cpu/runs.cpp cpu/dense.cpp cpu/packed.cpp cpu/planes.cpp)
  target_compile_definitions(kernels_${name} PRIVATE TENSORROLL_SET=${name})
  target_compile_options(kernels_${name} PRIVATE
    ${OPTIMIZE} -ffp-contract=off -fno-trapping-math -fvisibility=hidden -Wall -Wextra ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

set_source_files_properties(cpu/gemm.cpp cpu/packed.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
# Only the products in bytes may use VNNI. An AVX-512 processor that lacks it takes those of AVX2.
set_source_files_properties(cpu/planes.cpp PROPERTIES COMPILE_OPTIONS
  "-ffp-contract=fast;$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,kernels_avx512>:-mavx512vnni>")

add_instruction_set(plain -DTENSORROLL_PLAIN)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

install(TARGETS _native LIBRARY DESTINATION tensorroll_cli)
install(DIRECTORY kernels cuda cudaq qsharp DESTINATION tensorroll_cli/kernel_sources PATTERN __pycache__ EXCLUDE)
if(SKBUILD_DATA_DIR)
  install(DIRECTORY man/ DESTINATION "${SKBUILD_DATA_DIR}/share/man/man1"
    FILES_MATCHING PATTERN "*.1" PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY schemas DESTINATION "${SKBUILD_DATA_DIR}/share/tensorroll"
    FILES_MATCHING PATTERN "*.json" PATTERN __pycache__ EXCLUDE)
endif()
