// bn_ext._C. bn_ext/_C.pyi describes what it holds.
#include "binding/call.h"
#include "binding/devices.h"
#include "binding/package.h"
#include "binding/passes.h"
#include "binding/shortcut.h"

namespace bn::binding {
namespace {

void connect(const py::kwargs& names) {
  const auto keep = [&](const char* name) { return py::object(names[name]).release(); };
  package.call_type = keep("call_type");
  package.checked_gpus = keep("checked_gpus");
  package.draw_dropout_key = keep("draw_dropout_key");
  package.forward_ad = keep("forward_ad");
  package.backward_number = keep("backward_number");
  package.is_outside_functions = keep("is_outside_functions");
  package.top_hooks = keep("top_hooks");
  package.empty_strided_cpu = keep("empty_strided_cpu");
  package.alarms = py::tuple(names["alarms"]).release();
}

py::tuple tuple_of(std::initializer_list<const char*> names) {
  py::list found;
  for (const char* name : names) found.append(name);
  return found;
}

}  // namespace

#ifdef BN_NEEDS_GIL
PYBIND11_MODULE(_C, module) {
#else
PYBIND11_MODULE(_C, module, py::mod_gil_not_used()) {
#endif
  load_torch_api();
  package.module = module;
  py::register_local_exception<Refusal>(module, "Refusal", PyExc_ValueError);
#define BN_FIELD_NAME(field, name) name,
#define BN_ACTIVATION_NAME(Name, name, kind) name,
  module.attr("call_fields") = tuple_of({BN_CALL_FIELDS(BN_FIELD_NAME)});
  module.attr("activations") = tuple_of({BN_ACTIVATIONS(BN_ACTIVATION_NAME)});
  module.def("connect", connect);

  module.def("is_unwatched", is_unwatched);
  module.def("try_layer", try_layer);
  module.def("try_call", try_call);
  module.def("forward", forward);
  module.def("infer", infer);
  module.def("reapply", reapply);
  module.def("update", update);
  module.def("backward", backward);
  module.def("forward_into", forward_into);
  module.def("kernel_calls", kernel_calls);
  describe_devices(module);
}

}  // namespace bn::binding
