cmake_minimum_required(VERSION 3.23...3.31)
project(anyzero_cuda LANGUAGES NONE)

include(csrc/shared/kernels.cmake)
if(SKBUILD)
  anyzero_fill_wheel()
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Every GPU that this nvcc knows, since a login node's says nothing of the cluster's.
  set(CMAKE_CUDA_ARCHITECTURES all-major)
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "There is no nvcc that works. Put the CUDA toolkit's on the PATH, or name it "
                      "in CUDACXX. CUDAHOSTCXX names a host compiler that it supports.")
endif()
enable_language(CXX)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(FATAL_ERROR "The kernels need nvcc 11.8 or newer, not ${CMAKE_CUDA_COMPILER_VERSION}.")
endif()

anyzero_add_kernels(anyzero_cuda_native csrc/kernels.cu "${CMAKE_CUDA_COMPILER_VERSION}")
# With a runtime of its own, the module needs only the driver, whichever CUDA torch was built for.
set_target_properties(anyzero_cuda_native PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
