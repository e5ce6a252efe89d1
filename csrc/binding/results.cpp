#include "binding/results.h"

#include <algorithm>

#include "binding/package.h"

namespace bn::binding {
namespace {

py::object tuple_of(const Index* values, int count) {
  py::object tuple = steal_or_throw(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i,
                     steal_or_throw(PyLong_FromLongLong(values[i])).release().ptr());
  }
  return tuple;
}

// The dimension that is `place`-th in memory, counting from the one whose elements are adjacent.
int dim_at(int place, int rank, bool channels_last) {
  if (!channels_last || place == rank - 1) return rank - 1 - place;
  return place == 0 ? 1 : rank - place;
}

py::object allocate(const Tensor& input, const Index* shape, int rank, py::handle dtype,
                    bool channels_last = false) {
  Index strides[Tensor::kMaxRank] = {}, inside = 1;
  for (int place = 0; place < rank; ++place) {
    const int dim = dim_at(place, rank, channels_last);
    strides[dim] = inside;
    inside *= std::max<Index>(shape[dim], 1);
  }
  const py::object sizes = tuple_of(shape, rank), steps = tuple_of(strides, rank);
  if (input.device.device_type == kDLCPU && !package.empty_strided_cpu.is_none()) {
    return invoke(package.empty_strided_cpu, sizes, steps, dtype);
  }
  return input.object.attr("new_empty_strided")(sizes, steps, py::arg("dtype") = dtype);
}

bool is_contiguous(const Tensor& tensor, bool channels_last) {
  Index inside = 1;
  for (int place = 0; place < tensor.rank; ++place) {
    const int dim = dim_at(place, tensor.rank, channels_last);
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != inside) return tensor.is_empty();
    inside *= tensor.shape[dim];
  }
  return true;
}

// As `keeps_channels_last` in bn_ext/_spec/layout.py, which traced code needs in Python.
bool keeps_channels_last(const Tensor& input, int channel_dim) {
  if (input.rank < 4 || input.rank > 5 || channel_dim != 1) return false;
  // An empty tensor counts as contiguous in every layout.
  if (!input.is_empty() && is_contiguous(input, false)) return false;
  if (!input.is_empty() && is_contiguous(input, true)) return true;
  Index inside = 1;
  for (int place = 0; place < input.rank; ++place) {
    const int dim = dim_at(place, input.rank, true);
    if (input.strides[dim] < inside || (dim == 0 && inside == input.strides[1])) return false;
    inside = input.strides[dim] * input.shape[dim];
  }
  return true;
}

}  // namespace

py::object new_output(const Request& request) {
  const Tensor& input = request.input();
  return allocate(input, input.shape, input.rank, torch_api().dtypes[int(request.problem.dtype)],
                  keeps_channels_last(input, request.channel_dim()));
}

// A transposed input gets a transposed gradient, since its producer works in that layout.
py::object new_input_gradient(const Request& request) {
  const Tensor& input = request.input();
  if (input.rank > 3 || is_contiguous(input, false)) return new_output(request);
  return py::module_::import("torch").attr("empty_like")(input.object);
}

py::object new_per_channel(const Request& request, py::handle dtype) {
  return allocate(request.input(), &request.problem.channels, 1, dtype);
}

py::object new_statistics(const Request& request) {
  const Index shape[] = {request.statistics_groups() + request.records_affine(), 3,
                         request.problem.channels};
  return allocate(request.input(), shape, 3, torch_api().dtypes[int(Dtype::kFloat64)]);
}

}  // namespace bn::binding
