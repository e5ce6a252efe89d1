#include "binding/shortcut.h"

#include "binding/call.h"
#include "binding/package.h"
#include "binding/passes.h"

// A Python string, made once.
#define BN_STRING(text)                                                \
  ([] {                                                                \
    static const py::handle string = PyUnicode_InternFromString(text); \
    return string;                                                     \
  }())

namespace bn::binding {
namespace {

py::object attribute(handle object, handle name) {
  return steal_or_throw(PyObject_GetAttr(object.ptr(), name.ptr()));
}

// Reads a layer's attributes from its dictionaries. nn.Module's __getattr__ is written in Python,
// and takes longer than a small layer's kernel.
class LayerState {
 public:
  explicit LayerState(handle layer)
      : layer_(layer), own_(steal_or_throw(PyObject_GenericGetDict(layer.ptr(), nullptr))) {}

  // `registry` names the dictionary in which nn.Module keeps this attribute, if it keeps it apart.
  py::object get(handle name, handle registry = {}) const {
    if (!is_overridden(name)) {
      py::object found = find(own_, name);
      if (!found && registry && !is_overridden(BN_STRING("__getattr__"))) {
        found = find(find(own_, registry), name);
      }
      if (found) return found;
    }
    return attribute(layer_, name);
  }

 private:
  // FSDP wraps the dictionaries, and a wrapper may answer otherwise than its contents.
  static py::object find(handle dictionary, handle name) {
    if (!dictionary || !PyDict_CheckExact(dictionary.ptr())) return {};
#ifdef Py_GIL_DISABLED
    // Another thread could free a borrowed entry.
    PyObject* entry = nullptr;
    if (PyDict_GetItemRef(dictionary.ptr(), name.ptr(), &entry) < 0) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(entry);
#else
    return py::reinterpret_borrow<py::object>(PyDict_GetItem(dictionary.ptr(), name.ptr()));
#endif
  }

  // As by a property of a subclass.
  bool is_overridden(handle name) const {
    auto* base = reinterpret_cast<PyTypeObject*>(package.layer_type.ptr());
    return _PyType_Lookup(Py_TYPE(layer_.ptr()), name.ptr()) != _PyType_Lookup(base, name.ptr());
  }

  const handle layer_;
  const py::object own_;
};

// As FusedBatchNorm._call, which TorchScript and Dynamo need in Python.
py::object call_of(const LayerState& layer, handle mask, handle lengths, handle fused) {
  auto* type = reinterpret_cast<PyTypeObject*>(package.call_type.ptr());
  const py::object options = layer.get(BN_STRING("_option_values"));
  py::object fields[Call::kFieldCount];
  const auto borrow = [](handle value) { return py::reinterpret_borrow<py::object>(value); };
  const auto item = [](handle tuple, int index) {
    PyObject* found = PyTuple_GetItem(tuple.ptr(), index);
    if (!found) throw py::error_already_set();
    return py::reinterpret_borrow<py::object>(found);
  };
  for (int option = 0; option < Call::kOptionCount; ++option)
    fields[option] = item(options, option);
  if (!fused.is_none()) {
    fields[Call::kActivation] = item(fused, 0);
    fields[Call::kNegativeSlope] = item(fused, 1);
  }
  const handle buffers = BN_STRING("_buffers");
  fields[Call::kRunningMean] = layer.get(BN_STRING("running_mean"), buffers);
  fields[Call::kRunningVar] = layer.get(BN_STRING("running_var"), buffers);
  const bool trains = is_true(layer.get(BN_STRING("training"))) && !is_true(fields[Call::kFrozen]);
  const bool has_buffers =
      !fields[Call::kRunningMean].is_none() || !fields[Call::kRunningVar].is_none();
  fields[Call::kCounter] =
      trains ? layer.get(BN_STRING("num_batches_tracked"), buffers) : py::none();
  fields[Call::kPool] = fields[Call::kDropoutKey] = py::none();
  fields[Call::kPaddingMask] = borrow(mask);
  fields[Call::kLengths] = borrow(lengths);
  fields[Call::kTraining] = py::bool_(trains || !has_buffers);
  fields[Call::kUpdate] = py::bool_(trains && is_true(layer.get(BN_STRING("track_running_stats"))));
  fields[Call::kMomentum] = layer.get(BN_STRING("momentum"));
  fields[Call::kEps] = layer.get(BN_STRING("eps"));

  // A named tuple's own constructor is written in Python too.
  const py::object values = steal_or_throw(PyTuple_New(Call::kFieldCount));
  for (int i = 0; i < Call::kFieldCount; ++i) {
    PyTuple_SET_ITEM(values.ptr(), i, fields[i].release().ptr());
  }
  return steal_or_throw(PyTuple_Type.tp_new(type, py::make_tuple(values).ptr(), nullptr));
}

bool requires_grad(handle tensor) {
  return is_plain_tensor(tensor) && is_true(attribute(tensor, BN_STRING("requires_grad")));
}

bool is_inference(handle tensor) {
  return is_plain_tensor(tensor) && ask(torch_api().is_inference, tensor);
}

bool can_load_kernels(handle input) {
  return is_true(attribute(input, BN_STRING("is_cpu"))) ||
         invoke(package.device_obstacle, attribute(input, BN_STRING("device"))).is_none();
}

// Whether bn_ext/routing/recomputation.py would leave this training call as it is.
bool is_first_pass(const Call& call, handle input, bool grad_enabled) {
  if (invoke(package.current_graph_task_id).cast<int64_t>() != -1) return false;
  if (call.flag(Call::kAllowSingleElement)) {
    const bool may_be_single = Tensor(input, "input", true).shape[0] <= 1 ||
                               call.has(Call::kGhostBatchSize) || call.has(Call::kPaddingMask) ||
                               call.has(Call::kLengths);
    if (may_be_single) return false;
  }
  if (call.has(Call::kRenorm) &&
      (!grad_enabled || ask(package.saved_tensor_hooks, handle(Py_True)))) {
    return false;
  }
  // This may be the first pass of a reentrant checkpoint, which has to be noted.
  if (!grad_enabled) {
    const handle buffer = call[call.has(Call::kRunningMean) ? Call::kRunningMean : Call::kCounter];
    invoke(package.should_update, buffer, call[Call::kUpdate], handle(Py_False));
  }
  return true;
}

py::object run_if_ordinary(handle input, handle weight, handle bias, handle residual,
                           handle tuple) {
  const Call call(tuple);
  // Python turns other masks into this kind. Finding that out by an exception would be slow.
  if (call.has(Call::kPaddingMask)) {
    const Tensor mask(call[Call::kPaddingMask], "mask", true);
    if (mask.type.code != kDLBool || mask.rank + 1 != Tensor(input, "input", true).rank)
      return py::none();
  }
  const bool grad_enabled = ask(torch_api().is_grad_enabled);
  const bool training = call.flag(Call::kTraining);
  if (training && !is_first_pass(call, input, grad_enabled)) {
    return py::none();
  }
  const bool needs_gradient = grad_enabled && (requires_grad(input) || requires_grad(weight) ||
                                               requires_grad(bias) || requires_grad(residual));
  if (!needs_gradient) return infer(input, weight, bias, residual, tuple);
  // Autograd refuses to save these, but only after forward has updated the buffers.
  if (training && (is_inference(input) || is_inference(weight) || is_inference(residual) ||
                   is_inference(call[Call::kPaddingMask]) || is_inference(call[Call::kLengths]))) {
    return py::none();
  }
  return invoke(package.differentiate, input, weight, bias, residual, tuple, package.engine);
}

}  // namespace

bool is_unwatched() {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(package.alarms.ptr()); ++i) {
    if (ask(PyTuple_GET_ITEM(package.alarms.ptr(), i))) return false;
  }
  return attribute(package.forward_ad, BN_STRING("_current_level")).cast<int>() < 0;
}

py::object try_call(handle input, handle weight, handle bias, handle residual, handle call) {
  if (!is_plain_tensor(input) || !is_unwatched() || !can_load_kernels(input)) return py::none();
  // Lengths may come as a list. An exception would cost more than the whole call.
  if (const handle lengths = Call(call)[Call::kLengths];
      !lengths.is_none() && !is_plain_tensor(lengths)) {
    return py::none();
  }
  try {
    return run_if_ordinary(input, weight, bias, residual, call);
  } catch (const Refusal&) {
    return py::none();
  } catch (py::error_already_set& error) {
    if (!error.matches(attribute(package.engine, BN_STRING("Refusal")))) throw;
    return py::none();
  }
}

py::object try_layer(handle layer, handle input, handle mask, handle lengths, handle residual,
                     handle fused) {
  const LayerState state(layer);
  const handle parameters = BN_STRING("_parameters");
  return try_call(input, state.get(BN_STRING("weight"), parameters),
                  state.get(BN_STRING("bias"), parameters), residual,
                  call_of(state, mask, lengths, fused));
}

}  // namespace bn::binding
