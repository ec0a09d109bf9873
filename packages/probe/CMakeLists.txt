cmake_minimum_required(VERSION 3.20...3.31)
project(kiln_probe LANGUAGES CXX)

option(PROBE_CUDA "Build the CUDA kernels" OFF)
set(PROBE_PYTHON_INCLUDE "" CACHE STRING "The folders that hold the target's Python.h and pyconfig.h")
set(PROBE_EXT_SUFFIX "" CACHE STRING "The target's suffix for extension modules")

# FindPython runs the interpreter that it finds, so a cross build names the target's Python itself.
if(NOT PROBE_PYTHON_INCLUDE AND NOT PROBE_EXT_SUFFIX AND NOT CMAKE_CROSSCOMPILING)
  find_package(Python 3.9 REQUIRED COMPONENTS Interpreter Development.Module)
  set(PROBE_PYTHON_INCLUDE "${Python_INCLUDE_DIRS}")
  set(PROBE_EXT_SUFFIX ".${Python_SOABI}.so")
elseif(NOT PROBE_PYTHON_INCLUDE OR NOT PROBE_EXT_SUFFIX)
  message(FATAL_ERROR "Building for another Python needs both PROBE_PYTHON_INCLUDE and PROBE_EXT_SUFFIX.")
endif()

# Only the headers: pybind11's CMake package would look for Python again, and turn on LTO.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import pybind11; print(pybind11.get_include())"
  OUTPUT_VARIABLE pybind11_include OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

if(PROBE_CUDA)
  enable_language(CUDA)
endif()

add_library(_core MODULE src/module.cpp src/build_info.cpp src/language.cpp src/thrower.cpp src/simd.cpp)
target_include_directories(_core SYSTEM PRIVATE "${pybind11_include}" ${PROBE_PYTHON_INCLUDE})
target_compile_options(_core PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fopenmp;-Wall;-Wextra>")
target_link_options(_core PRIVATE "$<HOST_LINK:-fopenmp>")
set_target_properties(_core PROPERTIES
  PREFIX "" SUFFIX "${PROBE_EXT_SUFFIX}"
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden)
# The bindings are most of the compile time, and hold no arithmetic.
set_source_files_properties(src/module.cpp PROPERTIES COMPILE_OPTIONS -O1)

if(PROBE_CUDA)
  target_sources(_core PRIVATE src/device.cu)
  target_compile_definitions(_core PRIVATE PROBE_CUDA)
  set_target_properties(_core PROPERTIES
    CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
endif()

install(TARGETS _core LIBRARY DESTINATION kiln_probe)
