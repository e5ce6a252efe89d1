#include "binding/request.h"

#include <algorithm>

#include "binding/devices.h"
#include "core/channels.h"

namespace bn::binding {

Request::Request(py::handle input, py::handle weight, py::handle bias, py::handle residual,
                 py::handle call)
    : call_(call), input_(input, "input") {
  if (!has_kernels(input_.device))
    input_.refuse("is on a device that this build has no kernels for");
  if (input_.rank < 2) input_.refuse("has fewer than two dimensions");
  const Index channel_dim = call_.integer(Call::kChannelDim);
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
  problem.eps = call_.number(Call::kEps);
  if (!(problem.eps > 0 || (problem.eps == 0 && !call_.flag(Call::kTraining)))) {
    throw Refusal("eps is not positive");
  }
  problem.weight = parameter(weight, "weight", Use::kRead);
  problem.bias = parameter(bias, "bias", Use::kRead);
  set_operand(kResidual, residual, "residual");
  set_groups();
  set_activation();
  set_padding();
  set_dropout();
}

Tensor Request::beside_input(py::handle object, const char* name, bool never_negated) const {
  const Tensor tensor(object, name, never_negated);
  tensor.require_device(input_.device);
  return tensor;
}

Tensor Request::walkable(const Tensor& tensor, int first, int count) {
  if (tensor.joint_stride(first, count)) return tensor;
  copies_.push_back(tensor.object.attr("detach")().attr("contiguous")());
  return Tensor(copies_.back(), "a contiguous copy", true);
}

View Request::view_of(const Tensor& given) {
  const int spatial_dims = input_.rank - 2;
  const Tensor tensor = walkable(given, first_spatial_dim_, spatial_dims);
  return {tensor.data, tensor.strides[0], tensor.strides[channel_dim_],
          *tensor.joint_stride(first_spatial_dim_, spatial_dims)};
}

void Request::set_operand(Operand operand, py::handle object, const char* name) {
  if (object.is_none()) return;
  const bool is_result = operand >= kOutput;
  const Tensor tensor = beside_input(object, name, is_result);
  tensor.require_type(input_.type, "does not have the input's dtype");
  tensor.require_shape(input_.shape, input_.rank);
  if (is_result) {
    tensor.require_dense(false);
    if (!tensor.joint_stride(first_spatial_dim_, input_.rank - 2)) {
      tensor.refuse("has scattered positions");
    }
  }
  problem.operands[operand] = view_of(tensor);
}

Series Request::per_channel(const Tensor& tensor, Use use) const {
  tensor.require_shape({problem.channels});
  if (use != Use::kRead && problem.channels > 1 && tensor.strides[0] == 0) {
    tensor.refuse("keeps all its channels in one place");
  }
  return {tensor.data, tensor.strides[0]};
}

bool Request::may_accompany_input(Dtype dtype) const {
  return dtype == problem.dtype || (size_of(problem.dtype) == 2 && dtype == Dtype::kFloat32);
}

constexpr const char* kOddDtype = "has a dtype that does not go with the other arguments";

Series Request::parameter(py::handle object, const char* name, Use use) {
  if (object.is_none()) return {};
  const Tensor tensor = beside_input(object, name, use == Use::kFill);
  const Dtype dtype = tensor.floating_dtype();
  if (has_parameters_ ? dtype != problem.parameter_dtype : !may_accompany_input(dtype)) {
    tensor.refuse(kOddDtype);
  }
  problem.parameter_dtype = dtype;
  has_parameters_ = true;
  return per_channel(tensor, use);
}

void Request::set_running() {
  Running& running = problem.running;
  const bool training = call_.flag(Call::kTraining), has_buffers = call_.has(Call::kRunningMean);
  if (has_buffers != call_.has(Call::kRunningVar) || (!training && !has_buffers)) {
    throw Refusal("running_mean or running_var is missing");
  }
  running.dtype = problem.parameter_dtype;
  if (has_buffers) {
    const Tensor mean = beside_input(call_[Call::kRunningMean], "running_mean");
    const Tensor variance = beside_input(call_[Call::kRunningVar], "running_var");
    running.dtype = mean.floating_dtype();
    variance.require_type(mean.type, kOddDtype);
    const bool is_narrower = size_of(running.dtype) < size_of(problem.parameter_dtype);
    if (!may_accompany_input(running.dtype) || is_narrower) mean.refuse(kOddDtype);
    running.mean = per_channel(mean, training ? Use::kUpdate : Use::kRead);
    running.variance = per_channel(variance, training ? Use::kUpdate : Use::kRead);
  }
  if (!training) return;
  if (renormalizes()) set_limits();
  Index one = 1;
  running.pool = table(call_[Call::kPool], "pool", one, 3);
  running.counter = running.pool ? nullptr : counter();
  running.update = call_.flag(Call::kUpdate) && (has_buffers || running.counter);
  running.cumulative = !call_.has(Call::kMomentum) && running.counter;
  running.momentum = call_.has(Call::kMomentum) ? call_.number(Call::kMomentum) : 0;
  running.stand_in_for_singles = has_buffers && call_.flag(Call::kAllowSingleElement);
}

void Request::set_limits() {
  if (!problem.running.mean.data) throw Refusal("renorm needs running statistics");
  const Tensor limits(call_[Call::kRenorm], "renorm", true);
  limits.require_device({kDLCPU, 0});
  limits.require_type(kFloat64, "is not float64");
  limits.require_shape({2});
  problem.r_max = read_element<double>(limits.data, 0);
  problem.d_max = read_element<double>(limits.data, limits.strides[0]);
}

void Request::set_statistics(py::handle object) {
  Index groups = 0;
  problem.statistics = table(object, "statistics", groups, 3);
  if (!problem.statistics) return;
  const auto group = [&](Index index) { return problem.statistics + index * 3 * problem.channels; };
  if (renormalizes()) problem.corrections = group(problem.groups);
  if (groups == statistics_groups() + 1) {
    problem.affine = group(groups - 1);
  } else if (groups != statistics_groups()) {
    throw Refusal("statistics does not have the shape of this call's");
  }
}

double* Request::table(py::handle object, const char* name, Index& groups, Index rows) const {
  if (object.is_none()) return nullptr;
  const Tensor tensor = beside_input(object, name, true);
  if (groups == 0 && tensor.rank > 0) groups = tensor.shape[0];
  tensor.require_type(kFloat64, "is not float64");
  tensor.require_shape({groups, rows, problem.channels});
  tensor.require_dense(true);
  if (reinterpret_cast<uintptr_t>(tensor.data) % sizeof(double)) tensor.refuse("is misaligned");
  return reinterpret_cast<double*>(tensor.data);
}

int64_t* Request::counter() const {
  if (!call_.has(Call::kCounter)) return nullptr;
  const Tensor tensor = beside_input(call_[Call::kCounter], "num_batches_tracked", true);
  tensor.require_type(kInt64, "is not int64");
  tensor.rank == 0 ? tensor.require_shape({}) : tensor.require_shape({1});
  return reinterpret_cast<int64_t*>(tensor.data);
}

// The pieces of torch.chunk(ceil(samples / ghost_batch_size)).
void Request::set_groups() {
  problem.groups = 1;
  problem.group_samples = problem.samples;
  if (!call_.has(Call::kGhostBatchSize)) return;
  const Index limit = call_.integer(Call::kGhostBatchSize);
  if (limit < 2) throw Refusal("ghost_batch_size is below 2");
  if (!call_.flag(Call::kTraining) || problem.samples <= limit) return;
  problem.group_samples = even_piece(problem.samples, limit);
  problem.groups = ceil_div(problem.samples, problem.group_samples);
}

void Request::set_activation() {
  const py::handle name = call_[Call::kActivation];
  if (name.is_none()) return;
#define BN_ENTRY(Name, text, kind) {text, Activation::k##Name},
  constexpr std::pair<const char*, Activation> kNames[] = {BN_ACTIVATIONS(BN_ENTRY)};
#undef BN_ENTRY
  for (const auto& [known, activation] : kNames) {
    if (PyUnicode_Check(name.ptr()) && PyUnicode_CompareWithASCIIString(name.ptr(), known) == 0) {
      problem.activation = activation;
      problem.negative_slope = call_.number(Call::kNegativeSlope);
      return;
    }
  }
  throw Refusal("activation is unknown");
}

void Request::set_dropout() {
  const double probability = call_.number(Call::kDropout);
  if (probability == 0) return;
  if (!(0 < probability && probability <= 1)) throw Refusal("dropout is not a probability");
  const Tensor key = beside_input(call_[Call::kDropoutKey], "dropout_key", true);
  key.require_type(kInt64, "is not int64");
  key.require_shape({2});
  key.require_dense(true);
  constexpr double kDraws = 1 << 16;
  const double threshold = std::nearbyint(probability * kDraws);
  problem.dropout = {reinterpret_cast<const int64_t*>(key.data), uint32_t(threshold),
                     threshold < kDraws ? kDraws / (kDraws - threshold) : 0, channel_dim_ != 1};
}

void Request::set_padding() {
  if (call_.has(Call::kPaddingMask)) {
    Tensor mask = beside_input(call_[Call::kPaddingMask], "mask");
    mask.require_type(kBool, "is not bool");
    Index shape[Tensor::kMaxRank] = {problem.samples};
    std::copy_n(input_.shape + first_spatial_dim_, input_.rank - 2, shape + 1);
    mask.require_shape(shape, input_.rank - 1);
    mask = walkable(mask, 1, mask.rank - 1);
    problem.operands[kMask] = {mask.data, mask.strides[0], 0, *mask.joint_stride(1, mask.rank - 1)};
  }
  if (!call_.has(Call::kLengths)) return;
  const Tensor lengths = beside_input(call_[Call::kLengths], "lengths");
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
