# Builds every backend's kernels in one tree, for working on them. pip builds each on its own.
#
#   cmake -B build -DPython_EXECUTABLE=.venv/bin/python && cmake --build build
cmake_minimum_required(VERSION 3.23...3.31)
project(anyzero LANGUAGES NONE)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(Python_EXECUTABLE) # FindPython ignores a relative path
  get_filename_component(Python_EXECUTABLE "${Python_EXECUTABLE}" ABSOLUTE)
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  add_subdirectory(backends/cpu)
  add_subdirectory(backends/sim)
else()
  message(STATUS "Leaving out the cpu and sim backends: there is no C++ compiler.")
endif()

check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  add_subdirectory(backends/cuda)
else()
  message(STATUS "Leaving out the cuda backend: there is no nvcc that works.")
endif()

find_program(ANYZERO_SYCL_COMPILER icpx)
if(ANYZERO_SYCL_COMPILER)
  # A tree has one C++ compiler, and this backend needs another.
  include(ExternalProject)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  ExternalProject_Add(anyzero_xpu
    SOURCE_DIR "${PROJECT_SOURCE_DIR}/backends/xpu"
    BINARY_DIR "${PROJECT_BINARY_DIR}/backends/xpu"
    CMAKE_ARGS "-DCMAKE_BUILD_TYPE=${CMAKE_BUILD_TYPE}" "-DPython_EXECUTABLE=${Python_EXECUTABLE}"
               "-DANYZERO_SYCL_COMPILER=${ANYZERO_SYCL_COMPILER}"
    BUILD_ALWAYS ON
    INSTALL_COMMAND "")
else()
  message(STATUS "Leaving out the xpu backend: there is no icpx.")
endif()

message(STATUS "The hpu, npu and mps backends have nothing to compile.")
