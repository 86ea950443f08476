cmake_minimum_required(VERSION 3.18...3.31)
project(anyzero_sim LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT torch_dir)
  if(SKBUILD)
    message(FATAL_ERROR "anyzero-sim links the installed torch. Install torch and "
                        "scikit-build-core first, and give pip --no-build-isolation.")
  endif()
  message(STATUS "Leaving out the sim backend: ${Python_EXECUTABLE} has no torch.")
  return()
endif()
# Not find_package(Torch), which for a CUDA build of torch demands the CUDA toolkit.
find_library(ANYZERO_C10 c10 PATHS "${torch_dir}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(ANYZERO_TORCH_CPU torch_cpu PATHS "${torch_dir}/lib" NO_DEFAULT_PATH REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
add_library(anyzero_sim_runtime MODULE ${sources})
# torch's headers are most of the compile time, and a unity build reads them once.
set_target_properties(anyzero_sim_runtime PROPERTIES
                      OUTPUT_NAME _runtime PREFIX "" SUFFIX .so CXX_VISIBILITY_PRESET hidden
                      UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_features(anyzero_sim_runtime PRIVATE cxx_std_20)
# torch was built with NDEBUG, and some of its structs are laid out differently without it.
target_compile_definitions(anyzero_sim_runtime PRIVATE NDEBUG)
target_compile_options(anyzero_sim_runtime PRIVATE -O1 -Wall -Wextra)
target_include_directories(anyzero_sim_runtime SYSTEM PRIVATE "${torch_dir}/include")
target_link_libraries(anyzero_sim_runtime PRIVATE "${ANYZERO_C10}" "${ANYZERO_TORCH_CPU}")

install(TARGETS anyzero_sim_runtime LIBRARY DESTINATION .)
