# What the package's build and the simulator's have in common.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

get_filename_component(BN_SOURCE_DIR "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
include_directories("${BN_SOURCE_DIR}")

set(BN_WARNINGS -Wall -Wextra)
if("$ENV{BN_EXT_STRICT}")
  set(BN_STRICT ON)
  list(APPEND BN_WARNINGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${BN_WARNINGS}>")

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python variable)
  execute_process(COMMAND "${Python_EXECUTABLE}" ${ARGN} OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(pybind11_DIR -c "import pybind11\nprint(pybind11.get_cmake_dir())")
find_package(pybind11 CONFIG REQUIRED)
ask_python(BN_DLPACK_DIR -m tvm_ffi.config --dlpack-includedir)

# The module, with the given file choosing the kernels for each device.
function(add_binding devices_source)
  set(sources module.cpp passes.cpp request.cpp results.cpp shortcut.cpp tensor.cpp torch_api.cpp)
  list(TRANSFORM sources PREPEND "${BN_SOURCE_DIR}/binding/")
  pybind11_add_module(_C NO_EXTRAS ${sources} ${devices_source})
  target_include_directories(_C SYSTEM PRIVATE "${BN_DLPACK_DIR}")
  target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})
endfunction()

set(BN_CUDA_SOURCES kernel_bfloat16.cu kernel_float16.cu kernel_float32.cu kernel_float64.cu
                    epilogue.cu run.cu device.cu plan.cpp)
list(TRANSFORM BN_CUDA_SOURCES PREPEND "${BN_SOURCE_DIR}/cuda/")
