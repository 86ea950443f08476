cmake_minimum_required(VERSION 3.18...3.31)
project(anyzero_cpu LANGUAGES NONE)

if(SKBUILD)
  # The wheel carries its sources, so that the kernels can be built after it is installed.
  install(FILES CMakeLists.txt DESTINATION sources)
  install(DIRECTORY csrc DESTINATION sources)
  include(CheckLanguage)
  check_language(CXX)
  if(NOT CMAKE_CXX_COMPILER)
    message(WARNING "No C++ compiler: anyzero-cpu will use the torch reference ops and gloo.")
    return()
  endif()
  set(python_requirement "")
else()
  set(python_requirement REQUIRED)
endif()

enable_language(CXX)
find_package(Python 3.10 ${python_requirement} COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(WARNING "No Python headers: anyzero-cpu will use the torch reference ops and gloo.")
  return()
endif()
execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REGEX REPLACE "^['\"]|['\"]$" "" pybind11_hint "${pybind11_hint}") # it quotes for a shell
find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_hint}")
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)

# No link-time optimisation, which could move one path's instructions into another.
pybind11_add_module(anyzero_cpu_native NO_EXTRAS
                    csrc/bindings.cpp csrc/codec.cpp csrc/file_io.cpp csrc/ops.cpp
                    csrc/thread_pool.cpp)
set_target_properties(anyzero_cpu_native PROPERTIES OUTPUT_NAME _native)
target_link_libraries(anyzero_cpu_native PRIVATE Threads::Threads)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(anyzero_cpu_native PRIVATE
                 csrc/channel.cpp csrc/mailboxes.cpp csrc/queues.cpp csrc/shared_file.cpp)
endif()

function(add_simd_path name)
  add_library(anyzero_cpu_${name} OBJECT
              csrc/kernels.cpp csrc/codec_kernels.cpp csrc/narrow_kernels.cpp)
  target_compile_definitions(anyzero_cpu_${name} PRIVATE
                             ANYZERO_PATH=${name}_kernels ANYZERO_PATH_NAME="${name}"
                             ANYZERO_CODEC=${name}_codec ANYZERO_NARROW=${name}_narrow)
  # Without contraction, every path and every compiler rounds alike.
  target_compile_options(anyzero_cpu_${name} PRIVATE -O3 -fno-math-errno -ffp-contract=off ${ARGN})
  target_link_libraries(anyzero_cpu_native PRIVATE anyzero_cpu_${name})
endfunction()

add_simd_path(portable)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" ANYZERO_TARGET_IS_X86)
if(ANYZERO_TARGET_IS_X86)
  add_simd_path(avx2 -mavx2 -mf16c)
  add_simd_path(avx512 -mavx512f -Wno-maybe-uninitialized) # GCC 12 warns inside its own headers
  target_compile_definitions(anyzero_cpu_native PRIVATE ANYZERO_X86_PATHS)
endif()

install(TARGETS anyzero_cpu_native LIBRARY DESTINATION .)
