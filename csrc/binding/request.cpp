#include "binding/request.h"

#include <algorithm>

#include "binding/devices.h"
#include "core/channels.h"

namespace bn::binding {
namespace {

Index integer(py::handle object, const char* name) {
  const Index value = PyNumber_AsSsize_t(object.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    throw Refusal(name + std::string(" is not an integer"));
  }
  return value;
}

}  // namespace

Request::Request(py::handle input, py::handle weight, py::handle bias, py::handle residual,
                 py::handle call)
    : call_(call), input_(input, "input") {
  if (!PyTuple_Check(call.ptr()) || PyTuple_GET_SIZE(call.ptr()) != kFieldCount) {
    throw Refusal("call is not a bn_ext.call.Call");
  }
  if (!has_kernels(input_.device))
    input_.refuse("is on a device that this build has no kernels for");
  if (input_.rank < 2) input_.refuse("has fewer than two dimensions");
  const Index channel_dim = integer(field(kChannelDimField), "channel_dim");
  if (channel_dim != 1 && channel_dim != -1) throw Refusal("channel_dim is neither 1 nor -1");
  channel_dim_ = channel_dim == 1 ? 1 : input_.rank - 1;

  problem.dtype = problem.parameter_dtype = input_.floating_dtype();
  problem.samples = input_.shape[0];
  problem.channels = input_.shape[channel_dim_];
  first_spatial_dim_ = channel_dim_ == 1 ? 2 : 1;
  problem.length = 1;
  for (int i = 0; i < input_.rank - 2; ++i) problem.length *= input_.shape[first_spatial_dim_ + i];
  if (problem.channels == 0) input_.refuse("has no channels");
  problem.operands[kInput] = view_of(input_);
  problem.eps = number(kEpsField);
  if (!(problem.eps > 0)) throw Refusal("eps is not positive");
  problem.weight = per_channel(weight, "weight", Use::kRead);
  problem.bias = per_channel(bias, "bias", Use::kRead);
  set_operand(kResidual, residual, "residual");
  set_groups();
  set_activation();
  set_padding();
}

bool Request::flag(Field which) const {
  const int value = PyObject_IsTrue(field(which).ptr());
  if (value < 0) throw py::error_already_set();
  return value;
}

double Request::number(Field which) const {
  const double value = PyFloat_AsDouble(field(which).ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

Tensor Request::beside_input(py::handle object, const char* name, bool never_negated) const {
  const Tensor tensor(object, name, never_negated);
  tensor.require_device(input_.device);
  return tensor;
}

View Request::view_of(const Tensor& tensor) const {
  const Index position_stride = tensor.joint_stride(first_spatial_dim_, input_.rank - 2);
  return {tensor.data, tensor.strides[0], tensor.strides[channel_dim_], position_stride};
}

void Request::set_operand(Operand operand, py::handle object, const char* name) {
  if (object.is_none()) return;
  const Tensor tensor = beside_input(object, name, operand >= kOutput);
  tensor.require_type(input_.type, "does not have the input's dtype");
  tensor.require_shape(input_.shape, input_.rank);
  if (operand >= kOutput) tensor.require_dense(false);
  problem.operands[operand] = view_of(tensor);
}

Series Request::per_channel(py::handle object, const char* name, Use use) {
  if (object.is_none()) return {};
  const Tensor tensor = beside_input(object, name, use == Use::kFill);
  tensor.require_shape({problem.channels});
  const Dtype dtype = tensor.floating_dtype();
  const bool mixed = !has_parameters_ && size_of(problem.dtype) == 2 && dtype == Dtype::kFloat32;
  if (dtype != problem.parameter_dtype && !mixed) {
    tensor.refuse("has a dtype that does not go with the other arguments");
  }
  problem.parameter_dtype = dtype;
  has_parameters_ = true;
  if (use != Use::kRead && problem.channels > 1 && tensor.strides[0] == 0) {
    tensor.refuse("keeps all its channels in one place");
  }
  return {tensor.data, tensor.strides[0]};
}

double* Request::table(py::handle object, const char* name, Index& groups, Index rows) const {
  if (object.is_none()) return nullptr;
  if (PyByteArray_CheckExact(object.ptr()) && input_.device.device_type == kDLCPU) {
    char* bytes = PyByteArray_AS_STRING(object.ptr());
    const Index entries = PyByteArray_GET_SIZE(object.ptr()) / Index(rows * sizeof(double));
    if (groups == 1 && entries == problem.channels && uintptr_t(bytes) % sizeof(double) == 0) {
      return reinterpret_cast<double*>(bytes);
    }
  }
  const Tensor tensor = beside_input(object, name, true);
  if (groups == 0 && tensor.rank > 0) groups = tensor.shape[0];
  tensor.require_type(kFloat64, "is not float64");
  tensor.require_shape({groups, rows, problem.channels});
  tensor.require_dense(true);
  if (reinterpret_cast<uintptr_t>(tensor.data) % sizeof(double)) tensor.refuse("is misaligned");
  return reinterpret_cast<double*>(tensor.data);
}

int64_t* Request::counter() const {
  if (field(kCounterField).is_none()) return nullptr;
  const Tensor tensor = beside_input(field(kCounterField), "num_batches_tracked", true);
  tensor.require_type(kInt64, "is not int64");
  tensor.rank == 0 ? tensor.require_shape({}) : tensor.require_shape({1});
  return reinterpret_cast<int64_t*>(tensor.data);
}

// The pieces of torch.chunk(ceil(samples / ghost_batch_size)).
void Request::set_groups() {
  problem.groups = 1;
  problem.group_samples = problem.samples;
  if (field(kGhostBatchSizeField).is_none()) return;
  const Index limit = integer(field(kGhostBatchSizeField), "ghost_batch_size");
  if (limit < 2) throw Refusal("ghost_batch_size is below 2");
  if (!flag(kTrainingField) || problem.samples <= limit) return;
  problem.group_samples = even_piece(problem.samples, limit);
  problem.groups = ceil_div(problem.samples, problem.group_samples);
}

void Request::set_activation() {
  const py::handle name = field(kActivationField);
  if (name.is_none()) return;
#define BN_ENTRY(Name, text, kind) {text, Activation::k##Name},
  constexpr std::pair<const char*, Activation> kNames[] = {BN_ACTIVATIONS(BN_ENTRY)};
#undef BN_ENTRY
  for (const auto& [known, activation] : kNames) {
    if (PyUnicode_Check(name.ptr()) && PyUnicode_CompareWithASCIIString(name.ptr(), known) == 0) {
      problem.activation = activation;
      problem.negative_slope = number(kNegativeSlopeField);
      return;
    }
  }
  throw Refusal("activation is unknown");
}

void Request::set_padding() {
  if (!field(kMaskField).is_none()) {
    const Tensor mask = beside_input(field(kMaskField), "mask");
    mask.require_type(kBool, "is not bool");
    Index shape[Tensor::kMaxRank] = {problem.samples};
    std::copy_n(input_.shape + first_spatial_dim_, input_.rank - 2, shape + 1);
    mask.require_shape(shape, input_.rank - 1);
    problem.operands[kMask] = {mask.data, mask.strides[0], 0, mask.joint_stride(1, mask.rank - 1)};
  }
  if (field(kLengthsField).is_none()) return;
  const Tensor lengths = beside_input(field(kLengthsField), "lengths");
  if (problem.has(kMask)) lengths.refuse("is given together with a mask");
  if (input_.rank > 3) lengths.refuse("is given for more than one spatial dimension");
  lengths.require_type(kInt64, "is not int64");
  lengths.require_shape({problem.samples});
  problem.lengths = {lengths.data, lengths.strides[0]};
  // A GPU clamps them, since looking would mean waiting for it.
  for (Index sample = 0; is_host(input_.device) && sample < problem.samples; ++sample) {
    const auto length = read_element<int64_t>(lengths.data, sample * lengths.strides[0]);
    if (length < 0 || length > problem.length) {
      throw py::value_error("lengths must lie between 0 and " + std::to_string(problem.length) +
                            ", but one is " + std::to_string(length));
    }
  }
}

}  // namespace bn::binding
