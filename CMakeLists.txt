# Builds the operator libraries against LibTorch's stable ABI. setup.py drives this file.
cmake_minimum_required(VERSION 3.24)
project(metaopt LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The installed torch package")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# torch is always imported first, so the libraries must not remember the one they were built against.
set(CMAKE_SKIP_RPATH ON)

include_directories(csrc)
include_directories(SYSTEM ${TORCH_ROOT}/include)
link_directories(${TORCH_ROOT}/lib)
add_compile_definitions(TORCH_TARGET_VERSION=0x020a000000000000)

function(add_operator_library name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so")
  # libtorch brings in whichever backends the installed torch has, CUDA's included.
  if(NOT APPLE)
    target_link_options(${name} PRIVATE LINKER:--no-as-needed)
  endif()
  target_link_libraries(${name} PRIVATE torch torch_cpu)
  install(TARGETS ${name} LIBRARY DESTINATION .)
endfunction()

add_operator_library(_cpu csrc/cpu/library.cpp)
target_compile_options(_cpu PRIVATE -Wall -Wextra)

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT csrc/cpu/kernels.cpp csrc/cpu/image_kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE METAOPT_INSTRUCTION_SET=k${name})
  target_compile_options(kernels_${name} PRIVATE
    -Wall -Wextra -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast ${ARGN})
  target_link_libraries(_cpu PRIVATE kernels_${name})
endfunction()

add_instruction_set(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_cpu PRIVATE METAOPT_X86)
  add_instruction_set(Avx2 -mavx2 -mfma)
  add_instruction_set(Avx512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl
    -mprefer-vector-width=512)
endif()

find_program(NVCC nvcc HINTS $ENV{CUDA_HOME}/bin)
if(NVCC OR DEFINED ENV{CUDACXX})
  if(NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${NVCC})
  endif()
  if(DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
  else()
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  enable_language(CUDA)
  add_operator_library(_cuda csrc/cuda/library.cu)
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(_cuda PRIVATE USE_CUDA)
  target_compile_options(_cuda PRIVATE --expt-relaxed-constexpr -lineinfo)
endif()
