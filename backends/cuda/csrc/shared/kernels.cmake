# What the CMake projects of the CUDA and SYCL kernels have in common.

# A wheel carries its sources for `anyzero build`, and the kernels if they compile. They are built
# in a tree of their own, so that no fault of the toolchain can fail the installation.
function(anyzero_fill_wheel)
  file(GLOB_RECURSE sources RELATIVE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/csrc/*")
  foreach(source CMakeLists.txt ${sources})
    get_filename_component(file "${source}" REALPATH) # the shared ones are links
    get_filename_component(folder "sources/${source}" DIRECTORY)
    install(FILES "${file}" DESTINATION "${folder}")
  endforeach()
  if("$ENV{ANYZERO_SKIP_GPU_KERNELS}")
    return()
  endif()

  set(tree "${PROJECT_BINARY_DIR}/kernels")
  set(configure -S "${PROJECT_SOURCE_DIR}" -B "${tree}" -G "${CMAKE_GENERATOR}"
                -DCMAKE_BUILD_TYPE=Release "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
                "-DPython_EXECUTABLE=${Python_EXECUTABLE}")
  set(compile --build "${tree}" --parallel)
  set(collect --install "${tree}" --prefix "${tree}/installed")
  foreach(step configure compile collect)
    execute_process(COMMAND "${CMAKE_COMMAND}" ${${step}}
                    RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
    if(failed)
      message(WARNING "${PROJECT_NAME} is installed without its kernels:\n${said}")
      return()
    endif()
  endforeach()
  install(DIRECTORY "${tree}/installed/" DESTINATION . USE_SOURCE_PERMISSIONS)
endfunction()

# The module `_native`, and beside it the compiler's version, which can be read without loading it.
function(anyzero_add_kernels target source compiler_version)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                  OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE)
  string(REGEX REPLACE "^['\"]|['\"]$" "" pybind11_hint "${pybind11_hint}") # it quotes for a shell
  find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_hint}")

  pybind11_add_module(${target} NO_EXTRAS csrc/shared/bindings.cpp ${source})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _native CXX_STANDARD 17)
  target_compile_options(${target} PRIVATE
                         "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-strict-aliasing>")
  file(WRITE "${PROJECT_BINARY_DIR}/compiler-version.txt" "${compiler_version}\n")
  install(TARGETS ${target} LIBRARY DESTINATION .)
  install(FILES "${PROJECT_BINARY_DIR}/compiler-version.txt" DESTINATION .)
endfunction()
