// The driver is looked up at run time, so that the module also loads on a machine without one.
#include "cuda/driver.h"

#include <dlfcn.h>

namespace bn::cuda {

const Driver* driver() {
  static Driver calls;
  static const bool found = [] {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    const auto find = [&](const char* name, auto*& function) {
      function = reinterpret_cast<decltype(+function)>(dlsym(library, name));
      return function != nullptr;
    };
    return library && find("cuCtxGetDevice", calls.get_device) &&
           find("cuCtxGetCurrent", calls.get_context) && find("cuCtxSetCurrent", calls.set_context);
  }();
  return found ? &calls : nullptr;
}

}  // namespace bn::cuda
