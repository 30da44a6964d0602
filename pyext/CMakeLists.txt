find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_engine NO_EXTRAS
  module.cpp weights.cpp
  bind_devices.cpp bind_engine.cpp bind_grammar.cpp bind_kv_layout.cpp
  bind_kv_cache.cpp bind_matmul.cpp bind_sampling.cpp bind_vision.cpp)
target_link_libraries(_engine PRIVATE tiercel_core)
# It looks for the CUDA backend beside itself, after LD_LIBRARY_PATH.
set_target_properties(_engine PROPERTIES INSTALL_RPATH "$ORIGIN")
set_target_properties(_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 4)
target_link_options(_engine PRIVATE LINKER:--enable-new-dtags)
install(TARGETS _engine DESTINATION tiercel)
if(TARGET tiercel_cuda)
  install(TARGETS tiercel_cuda DESTINATION tiercel)
endif()

# Builds <name>.pyx as tiercel.<package>._<name>.
function(add_cython_module package name)
  add_custom_command(
    OUTPUT ${name}.cpp
    COMMAND Python::Interpreter -m cython --cplus --module-name tiercel.${package}._${name}
            ${CMAKE_CURRENT_SOURCE_DIR}/${name}.pyx --output-file ${name}.cpp
    DEPENDS ${name}.pyx)
  python_add_library(_${name} MODULE WITH_SOABI ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  install(TARGETS _${name} DESTINATION tiercel/${package})
endfunction()

add_cython_module(node detokenizer)
add_cython_module(api sse)
