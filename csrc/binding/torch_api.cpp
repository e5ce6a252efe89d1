#include "binding/torch_api.h"

#include <dlfcn.h>

#include <string>

namespace bn::binding {
namespace {

TorchApi api;

template <class Function>
void find_symbol(void* library, const char* name, Function& function) {
  function = library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
  if (!function) throw py::import_error(std::string("this build of torch has no ") + name);
}

const DLPackExchangeAPI* find_exchange(py::handle tensor_type) {
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_CheckExact(capsule.ptr())) throw py::import_error("torch 2.11 or newer is needed");
  auto* header = capsule.cast<py::capsule>().get_pointer<DLPackExchangeAPIHeader>();
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (!header) throw py::import_error("this torch no longer speaks the DLPack of this build");
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

}  // namespace

void load_torch_api() {
  const py::module_ torch = py::module_::import("torch");
  api.tensor_type = py::object(torch.attr("Tensor")).release();
  api.parameter_type = py::object(torch.attr("nn").attr("Parameter")).release();
  api.module_type = py::object(torch.attr("nn").attr("Module")).release();
  api.is_neg = py::object(api.tensor_type.attr("is_neg")).release();
  api.is_inference = py::object(api.tensor_type.attr("is_inference")).release();
  api.is_grad_enabled = py::object(torch.attr("is_grad_enabled")).release();
  for (const auto& [dtype, name] : {std::pair{Dtype::kFloat16, "float16"},
                                    {Dtype::kBFloat16, "bfloat16"},
                                    {Dtype::kFloat32, "float32"},
                                    {Dtype::kFloat64, "float64"}}) {
    api.dtypes[int(dtype)] = py::object(torch.attr(name)).release();
  }
  api.exchange = find_exchange(api.tensor_type);
  // A lookup in torch's extension module also searches the libraries that it depends on.
  const py::bytes path =
      py::module_::import("os").attr("fsencode")(torch.attr("_C").attr("__file__"));
  void* library = dlopen(std::string(path).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  find_symbol(library, "torch_parallel_for", api.threads.parallel_for);
  find_symbol(library, "torch_get_num_threads", api.threads.get_num_threads);
}

const TorchApi& torch_api() { return api; }

}  // namespace bn::binding
