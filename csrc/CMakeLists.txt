cmake_minimum_required(VERSION 3.24)
project(bn_ext LANGUAGES CXX)
include(cmake/common.cmake)
include(cmake/cuda.cmake)

add_binding(binding/devices.cpp)
target_sources(_C PRIVATE cpu/run.cpp cpu/plan.cpp)
set_source_files_properties(binding/devices.cpp PROPERTIES COMPILE_DEFINITIONS
                            "BN_CUDA_ARCHITECTURES=\"${BN_CUDA_ARCHITECTURES}\"")

function(add_instruction_set name)
  add_library(cpu_${name} OBJECT cpu/loops.cpp cpu/dropout_loops.cpp cpu/kernels.cpp cpu/staging.cpp
                                 cpu/kept_bits.cpp)
  target_compile_definitions(cpu_${name} PRIVATE BN_ISA=${name})
  # None of these changes a result. They let the loops over channels vectorize.
  target_compile_options(cpu_${name} PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=off
                                             ${ARGN})
  target_link_libraries(_C PRIVATE cpu_${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi2)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                      -mprefer-vector-width=512)
endif()

if(BN_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  # The architectures of one file are compiled side by side.
  string(APPEND CMAKE_CUDA_FLAGS " --threads 0")
  add_library(cuda_kernels OBJECT ${BN_CUDA_SOURCES} cuda/driver.cpp)
  target_link_libraries(_C PRIVATE cuda_kernels)
  if(BN_STRICT)
    target_compile_options(cuda_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
    set_source_files_properties(cuda/kernel_float16.cu cuda/kernel_bfloat16.cu cuda/kernel_float32.cu
                                PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
  endif()
  # torch brings a CUDA runtime of its own, which must not stand in for the one linked here.
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()

install(TARGETS _C LIBRARY DESTINATION bn_ext)
