add_custom_target(native_tests)
foreach(name background_test
    cpu_backend_test engine_test exact_matmul_test kernels_test kv_cache_test
    scheduler_test state_cache_test step_cost_model_test thread_pool_test)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(${name} PRIVATE tiercel_core)
  add_dependencies(native_tests ${name})
  add_test(NAME ${name} COMMAND ${name})
endforeach()
