cmake_minimum_required(VERSION 3.20)
project(stanchion_kernels LANGUAGES CXX)

option(STANCHION_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(STANCHION_COMPARE "Build the check that emulate.sh runs, instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(STANCHION_SANITIZE)
  add_compile_definitions(STANCHION_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
add_library(engine STATIC
  adapters.cpp allocation.cpp attention.cpp bidirectional_attention.cpp code_matrix.cpp
  convolution.cpp dense_matrix.cpp experts.cpp grouped_product.cpp indexer.cpp int16_matrix.cpp
  kv_cache.cpp latent_attention.cpp layer_group.cpp linear.cpp low_rank.cpp pool.cpp processor.cpp
  recurrence.cpp rounding.cpp row_operations.cpp sampler.cpp thread_pool.cpp)
target_link_libraries(engine PUBLIC Threads::Threads)
target_include_directories(engine PUBLIC .)
# Left to itself the compiler would fuse a product and a sum in one copy of a loop and not in
# another, and a row's result would depend on the size of its batch.
set(ARITHMETIC_OPTIONS -ffp-contract=off -fno-math-errno -Wall -Wextra)
target_compile_options(engine PRIVATE ${ARITHMETIC_OPTIONS})

# Compiles the kernels once more, with the given flags, for processor.cpp to choose from.
function(add_instruction_set name)
  add_library(kernels_${name} OBJECT kernels/code_table.cpp kernels/int16_table.cpp
    kernels/table.cpp)
  target_include_directories(kernels_${name} PRIVATE .)
  target_compile_options(kernels_${name} PRIVATE ${ARITHMETIC_OPTIONS} ${ARGN})
  target_compile_definitions(kernels_${name} PRIVATE
    STANCHION_ISA=${name} STANCHION_ISA_NAME="${name}" STANCHION_SIMD_HEADER="kernels/simd_${name}.h")
  string(TOUPPER ${name} upper)
  target_compile_definitions(engine PRIVATE STANCHION_HAS_${upper})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_instruction_set(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's scheduling before it allocates registers makes the products spill, and these cores reorder.
  set(UNSCHEDULED $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(neon -march=armv8.2-a+dotprod ${UNSCHEDULED})
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_instruction_set(neon_i8mm -march=armv8.2-a+dotprod+i8mm+bf16 ${UNSCHEDULED})
  endif()
endif()

if(STANCHION_COMPARE)
  add_executable(compare_instruction_sets ../../../tests/worker/backends/cpu/compare_instruction_sets.cpp)
  target_link_libraries(compare_instruction_sets PRIVATE engine)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernels
  bindings/adapters.cpp bindings/cache.cpp bindings/matrices.cpp bindings/module.cpp
  bindings/operations.cpp bindings/rounding.cpp bindings/sampler.cpp)
target_link_libraries(_kernels PRIVATE engine)

# Workers give the same bits only if their kernels are the same, so this is in their fingerprint.
file(GLOB sources CONFIGURE_DEPENDS *.cpp *.h bindings/* kernels/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(SHA256 ${source} source_digest)
  string(SHA256 digest "${digest}${source_digest}")
endforeach()
string(SUBSTRING ${digest} 0 12 digest)
set_property(SOURCE bindings/module.cpp
  PROPERTY COMPILE_DEFINITIONS STANCHION_SOURCE_DIGEST="${digest}")

install(TARGETS _kernels LIBRARY DESTINATION stanchion_worker)
