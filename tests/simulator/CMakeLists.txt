# The CUDA sources compiled as plain C++, against the stand-in headers of include/.
cmake_minimum_required(VERSION 3.24)
project(simulator LANGUAGES CXX)
include(../../csrc/cmake/common.cmake)

set(BN_SANITIZER "none" CACHE STRING "What watches the module: none or address")
include_directories(. include)
set_source_files_properties(${BN_CUDA_SOURCES} faults.cpp sectors.cpp PROPERTIES LANGUAGE CXX
                            COMPILE_OPTIONS "-xc++;-Wno-unknown-pragmas;-fno-strict-aliasing")

if(APPLE)
  # Its ucontext.h asks for the first, which alone would hide much else.
  add_compile_definitions(_XOPEN_SOURCE _DARWIN_C_SOURCE)
  add_compile_options(-Wno-deprecated-declarations)
endif()

set(flags_none -O2)
set(flags_address -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
set(flags_thread -O1 -g1 -fsanitize=thread)
set_source_files_properties(scheduler.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")

function(simulate target sanitizer)
  string(TOUPPER ${sanitizer} name)
  target_sources(${target} PRIVATE card.cpp scheduler.cpp)
  target_compile_definitions(${target} PRIVATE SANITIZE_${name})
  target_compile_options(${target} PRIVATE ${flags_${sanitizer}})
  target_link_options(${target} PRIVATE ${flags_${sanitizer}})
endfunction()

add_binding(devices.cpp)
target_sources(_C PRIVATE ${BN_CUDA_SOURCES} reuse.cpp sectors.cpp)
simulate(_C ${BN_SANITIZER})
# The simulated card has no lock of its own.
target_compile_definitions(_C PRIVATE BN_NEEDS_GIL)

foreach(sanitizer none address thread)
  add_executable(faults_${sanitizer} faults.cpp)
  simulate(faults_${sanitizer} ${sanitizer})
endforeach()

add_executable(races EXCLUDE_FROM_ALL races.cpp ${BN_CUDA_SOURCES})
simulate(races thread)
