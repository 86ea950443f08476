cmake_minimum_required(VERSION 3.23...3.31)
project(anyzero_xpu LANGUAGES NONE)

include(csrc/shared/kernels.cmake)
if(SKBUILD)
  anyzero_fill_wheel()
  return()
endif()

find_program(ANYZERO_SYCL_COMPILER icpx)
if(NOT ANYZERO_SYCL_COMPILER)
  message(FATAL_ERROR "There is no icpx. Put the oneAPI DPC++ compiler on the PATH, in the release "
                      "that torch.version.xpu names.")
endif()
set(CMAKE_CXX_COMPILER "${ANYZERO_SYCL_COMPILER}")
enable_language(CXX)

anyzero_add_kernels(anyzero_xpu_native csrc/kernels.cpp "${CMAKE_CXX_COMPILER_VERSION}")
# icpx's default model assumes that there are no NaNs. Splitting keeps the fp16 kernels from
# spoiling the rest on a device without fp16.
set(sycl_options -fsycl -fsycl-device-code-split=per_kernel -fp-model=precise)
set_source_files_properties(csrc/kernels.cpp PROPERTIES COMPILE_OPTIONS "${sycl_options}")
target_link_options(anyzero_xpu_native PRIVATE ${sycl_options})
