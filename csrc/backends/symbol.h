// A function pointer from a library that is loaded at run time.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

namespace tiercel {

class DynamicSymbol {
 public:
  // `handle` is the result of the preceding dlopen(). Throws std::runtime_error with dlerror().
  DynamicSymbol(void* handle, const char* name) : address_(handle ? dlsym(handle, name) : nullptr) {
    if (!address_) throw std::runtime_error(dlerror());
  }
  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_;
};

}  // namespace tiercel
