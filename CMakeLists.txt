cmake_minimum_required(VERSION 3.18)

if(NOT CMAKE_HOST_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "shoal runs on Linux only (x86-64 and aarch64), and this is ${CMAKE_HOST_SYSTEM_NAME}. "
                      "Use a Linux container, a virtual machine or WSL 2.")
endif()

project(shoal LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # so that the next build looks again
  message(FATAL_ERROR "shoal needs a C++20 compiler, and none was found. Install g++ 11 or newer: "
                      "`apt install g++` (Debian, Ubuntu) or `dnf install gcc-c++` (Fedora, RHEL).")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(SHOAL_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Each folder of csrc is one extension module of shoal._core, except common, which holds headers that they share.
file(GLOB modules CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/csrc" csrc/*)
list(REMOVE_ITEM modules common)
foreach(module IN LISTS modules)
  file(GLOB sources CONFIGURE_DEPENDS "csrc/${module}/*.cpp")
  nanobind_add_module(${module} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN shoal ${sources})
  target_compile_options(${module} PRIVATE -Wall -Wextra -Wshadow -ffp-contract=off
                                           $<$<BOOL:${SHOAL_WERROR}>:-Werror>)
  target_link_libraries(${module} PRIVATE Threads::Threads)
  install(TARGETS ${module} LIBRARY DESTINATION shoal/_core)
endforeach()
target_sources(hooks PRIVATE csrc/engine/call_site.cpp)
