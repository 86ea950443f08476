# Builds every backend's kernels in one tree, for working on them. pip builds each on its own.
#
#   cmake -B build -DPython_EXECUTABLE=.venv/bin/python && cmake --build build
cmake_minimum_required(VERSION 3.18...3.31)
project(anyzero LANGUAGES NONE)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  add_subdirectory(backends/cpu)
  add_subdirectory(backends/sim)
else()
  message(STATUS "Leaving out the cpu and sim backends: there is no C++ compiler.")
endif()
