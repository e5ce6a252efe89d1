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

  // An attribute in the layer's own dictionary, or else in its class.
  py::object own(handle name) const {
    const PyObject* in_class = in_class_of_layer(name);
    const bool has_priority = in_class && Py_TYPE(in_class)->tp_descr_set;
    py::object found = has_priority ? py::object() : find(own_, name);
    return found ? found : attribute(layer_, name);
  }

  // The dictionary with this name, in which nn.Module keeps parameters or buffers.
  py::object registry(handle name) const { return find(own_, name); }

  py::object registered(handle name, handle registry) const {
    // A class may override it, as SimpleFSDP does for `weight`.
    if (!has_stock_getattr_ || in_class_of_layer(name) || find(own_, name)) {
      return attribute(layer_, name);
    }
    py::object found = find(registry, name);
    return found ? found : attribute(layer_, name);
  }

  // Our own property for it only watches who reads it, and can be skipped.
  py::object eps() const {
    const handle name = BN_STRING("eps");
    const bool is_ours = in_class_of_layer(name) == in_class_of_layer(BN_STRING("_watched_eps"));
    py::object found = is_ours ? find(own_, name) : py::object();
    return found ? found : attribute(layer_, name);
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

  static PyObject* look_up(handle type, handle name) {
    return _PyType_Lookup(reinterpret_cast<PyTypeObject*>(type.ptr()), name.ptr());
  }

  PyObject* in_class_of_layer(handle name) const {
    return look_up(py::type::handle_of(layer_), name);
  }

  const handle layer_;
  const py::object own_;
  const bool has_stock_getattr_ = in_class_of_layer(BN_STRING("__getattr__")) ==
                                  look_up(torch_api().module_type, BN_STRING("__getattr__"));
};

// A named tuple's own constructor is written in Python, and so is slow.
py::object new_call(py::object (&fields)[Call::kFieldCount]) {
  auto* type = reinterpret_cast<PyTypeObject*>(package.call_type.ptr());
  const py::object values = steal_or_throw(PyTuple_New(Call::kFieldCount));
  for (int i = 0; i < Call::kFieldCount; ++i) {
    PyTuple_SET_ITEM(values.ptr(), i, fields[i].release().ptr());
  }
  return steal_or_throw(PyTuple_Type.tp_new(type, py::make_tuple(values).ptr(), nullptr));
}

py::object borrow(handle value) { return py::reinterpret_borrow<py::object>(value); }

// As FusedBatchNorm._call, which Dynamo needs in Python.
py::object call_of(const LayerState& layer, handle mask, handle lengths, handle fused,
                   handle dropout) {
  const py::object options = layer.own(BN_STRING("_option_values"));
  py::object fields[Call::kFieldCount];
  const auto item = [](handle tuple, int index) {
    PyObject* found = PyTuple_GetItem(tuple.ptr(), index);
    if (!found) throw py::error_already_set();
    return borrow(found);
  };
  for (int option = 0; option < Call::kOptionCount; ++option)
    fields[option] = item(options, option);
  if (!fused.is_none()) {
    fields[Call::kActivation] = item(fused, 0);
    fields[Call::kNegativeSlope] = item(fused, 1);
  }
  const bool is_in_training_mode = is_true(layer.own(BN_STRING("training")));
  if (!dropout.is_none()) {
    fields[Call::kDropout] = borrow(dropout);
  } else if (!is_in_training_mode) {
    fields[Call::kDropout] = py::float_(0.0);
  }
  const py::object buffers = layer.registry(BN_STRING("_buffers"));
  fields[Call::kRunningMean] = layer.registered(BN_STRING("running_mean"), buffers);
  fields[Call::kRunningVar] = layer.registered(BN_STRING("running_var"), buffers);
  const bool trains = is_in_training_mode && !is_true(fields[Call::kFrozen]);
  const bool has_buffers =
      !fields[Call::kRunningMean].is_none() || !fields[Call::kRunningVar].is_none();
  fields[Call::kCounter] =
      trains ? layer.registered(BN_STRING("num_batches_tracked"), buffers) : py::none();
  fields[Call::kPool] = trains ? layer.own(BN_STRING("_pooled_moments")) : py::none();
  fields[Call::kDropoutKey] = py::none();
  fields[Call::kPaddingMask] = borrow(mask);
  fields[Call::kLengths] = borrow(lengths);
  fields[Call::kTraining] = py::bool_(trains || !has_buffers);
  fields[Call::kUpdate] = py::bool_(trains && is_true(layer.own(BN_STRING("track_running_stats"))));
  fields[Call::kMomentum] = layer.own(BN_STRING("momentum"));
  fields[Call::kEps] = layer.eps();
  return new_call(fields);
}

py::object with_dropout_key(const Call& call, handle input) {
  py::object fields[Call::kFieldCount];
  for (int i = 0; i < Call::kFieldCount; ++i) fields[i] = borrow(call[Call::Field(i)]);
  fields[Call::kDropoutKey] =
      package.draw_dropout_key(py::arg("device") = attribute(input, BN_STRING("device")));
  return new_call(fields);
}

bool requires_grad(handle tensor) {
  return is_plain_tensor(tensor) && is_true(attribute(tensor, BN_STRING("requires_grad")));
}

bool is_inference(handle tensor) {
  return is_plain_tensor(tensor) && ask(torch_api().is_inference, tensor);
}

bool is_on_checked_device(handle input) {
  return is_true(attribute(input, BN_STRING("is_cpu"))) ||
         PySet_Contains(package.checked_gpus.ptr(), attribute(input, BN_STRING("device")).ptr()) >
             0;
}

// Whether no checkpoint can need more of this call than its result.
// bn_ext/_ops/recomputation.py deals with the other calls.
bool is_safe_from_checkpoints(const Call& call, handle input, bool has_dropout) {
  const bool training = call.flag(Call::kTraining);
  if (!training && !has_dropout) return true;
  if (invoke(package.backward_number).cast<int64_t>() != -1) return false;
  if (!ask(package.is_outside_functions)) return false;
  const bool may_be_single =
      call.flag(Call::kAllowSingleElement) &&
      (Tensor(input, "input", true).shape[0] <= 1 || call.has(Call::kGhostBatchSize) ||
       call.has(Call::kPaddingMask) || call.has(Call::kLengths));
  // A refusal after the key is drawn would draw another, but only in this pass of a checkpoint.
  const bool may_differ = may_be_single || call.has(Call::kRenorm) || has_dropout;
  return !may_differ || !ask(package.top_hooks, handle(Py_True));
}

py::object run_if_ordinary(handle input, handle weight, handle bias, handle residual, handle tuple,
                           handle differentiate) {
  const Call call(tuple);
  // Python turns other masks into this kind. Finding that out by an exception would be slow.
  if (call.has(Call::kPaddingMask)) {
    const Tensor mask(call[Call::kPaddingMask], "mask", true);
    if (mask.type.code != kDLBool || mask.rank + 1 != Tensor(input, "input", true).rank)
      return py::none();
  }
  const bool has_dropout = call.number(Call::kDropout) != 0;
  if (!is_safe_from_checkpoints(call, input, has_dropout)) return py::none();
  const bool needs_gradient =
      ask(torch_api().is_grad_enabled) && (requires_grad(input) || requires_grad(weight) ||
                                           requires_grad(bias) || requires_grad(residual));
  // Autograd refuses to save these, but only after forward has updated the buffers.
  if (needs_gradient && call.flag(Call::kTraining) &&
      (is_inference(input) || is_inference(weight) || is_inference(residual) ||
       is_inference(call[Call::kPaddingMask]) || is_inference(call[Call::kLengths]))) {
    return py::none();
  }
  const py::object keyed = has_dropout ? with_dropout_key(call, input) : borrow(tuple);
  if (!needs_gradient) return infer(input, weight, bias, residual, keyed);
  return invoke(differentiate, input, weight, bias, residual, keyed, package.module);
}

}  // namespace

bool is_unwatched() {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(package.alarms.ptr()); ++i) {
    if (ask(PyTuple_GET_ITEM(package.alarms.ptr(), i))) return false;
  }
  return attribute(package.forward_ad, BN_STRING("_current_level")).cast<int>() < 0;
}

py::object try_call(handle input, handle weight, handle bias, handle residual, handle call,
                    handle differentiate) {
  if (!is_plain_tensor(input) || !is_unwatched() || !is_on_checked_device(input)) return py::none();
  // Lengths may come as a list. An exception would cost more than the whole call.
  if (const handle lengths = Call(call)[Call::kLengths];
      !lengths.is_none() && !is_plain_tensor(lengths)) {
    return py::none();
  }
  try {
    return run_if_ordinary(input, weight, bias, residual, call, differentiate);
  } catch (const Refusal&) {
    return py::none();
  } catch (py::error_already_set& error) {
    if (!error.matches(attribute(package.module, BN_STRING("Refusal")))) throw;
    return py::none();
  }
}

py::object try_layer(handle layer, handle input, handle mask, handle lengths, handle residual,
                     handle fused, handle dropout, handle differentiate) {
  const LayerState state(layer);
  const py::object parameters = state.registry(BN_STRING("_parameters"));
  return try_call(input, state.registered(BN_STRING("weight"), parameters),
                  state.registered(BN_STRING("bias"), parameters), residual,
                  call_of(state, mask, lengths, fused, dropout), differentiate);
}

}  // namespace bn::binding
