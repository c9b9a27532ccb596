cmake_minimum_required(VERSION 3.18...3.30)
project(kvpool LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "kvpool needs a C++20 compiler and Python's headers. Install them with "
                      "'apt install g++ python3-dev' or 'dnf install gcc-c++ python3-devel'.")
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "kvpool needs Python's headers. Install them with "
                      "'apt install python3-dev' or 'dnf install python3-devel'.")
endif()
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

# No -march flag: the copy picks its instructions at run time.
nanobind_add_module(_native NOMINSIZE NB_DOMAIN kvpool kvpool_client/_common/protocol/native/module.cpp
                    kvpool_client/_transfer/native/python/bindings.cpp)
nanobind_add_module(_table NOMINSIZE NB_DOMAIN kvpool kvpool_server/master/native/module.cpp)
foreach(module _native _table)
  target_include_directories(${module} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${module} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
install(TARGETS _native LIBRARY DESTINATION kvpool_client)
install(TARGETS _table LIBRARY DESTINATION kvpool_server/master)
