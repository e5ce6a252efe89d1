#include "binding/tensor.h"

#include <algorithm>

#include "binding/devices.h"

namespace bn::binding {
namespace {

bool operator==(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

// A tensor without storage reports the address 0 + its storage offset. Asking for the offset is
// slow, so that is done only for an address small enough to be one.
bool points_nowhere(py::handle tensor, const char* data, int element_size) {
  constexpr uintptr_t kLargestOffset = uintptr_t{1} << 38;
  const auto address = reinterpret_cast<uintptr_t>(data);
  return address < kLargestOffset &&
         (!data || address == tensor.attr("storage_offset")().cast<uintptr_t>() * element_size);
}

}  // namespace

Tensor::Tensor(py::handle object, const char* name, bool never_negated)
    : object(object), name_(name) {
  const TorchApi& torch = torch_api();
  if (!is_plain_tensor(object)) {
    refuse(std::string("is a ") + Py_TYPE(object.ptr())->tp_name + ", not a plain tensor");
  }
  // DLPack does not show this bit.
  if (!never_negated && ask(torch.is_neg, object)) refuse("is lazily negated");

  DLTensor tensor;
  if (torch.exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    refuse("has no strided storage that DLPack can describe");
  }
  if (tensor.ndim > kMaxRank) refuse("has too many dimensions");
  device = tensor.device;
  type = tensor.dtype;
  rank = tensor.ndim;
  for (int dim = 0; dim < rank; ++dim) {
    shape[dim] = tensor.shape[dim];
    strides[dim] = tensor.strides[dim];
    if (strides[dim] < 0) refuse("has a negative stride");
  }
  alignas(16) static char nothing[16];
  if (is_empty()) {
    data = nothing;
    return;
  }
  data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  if (points_nowhere(object, data, type.bits / 8)) {
    // PyTorch's operators know a tensor of implicit zeros, but would crash on a freed one.
    if (object.attr("_is_zerotensor")().cast<bool>()) refuse("has no memory behind it");
    throw std::runtime_error(name + std::string(" has had its storage freed"));
  }
  const bool needs_alignment = !is_host(device) || type == kInt64;
  if (needs_alignment && reinterpret_cast<uintptr_t>(data) % std::max(type.bits / 8, 1) != 0) {
    refuse("does not start at a multiple of its element size");
  }
}

bool Tensor::is_empty() const { return std::count(shape, shape + rank, 0) > 0; }

void Tensor::refuse(const std::string& fault) const { throw Refusal(name_ + (" " + fault)); }

void Tensor::require_device(DLDevice expected) const {
  if (device.device_type != expected.device_type || device.device_id != expected.device_id) {
    refuse("is not on the input's device");
  }
}

void Tensor::require_type(DLDataType expected, const char* fault) const {
  if (!(type == expected)) refuse(fault);
}

void Tensor::require_shape(const Index* sizes, int count) const {
  if (std::equal(shape, shape + rank, sizes, sizes + count)) return;
  std::string expected;
  for (int dim = 0; dim < count; ++dim) expected += (dim ? ", " : "") + std::to_string(sizes[dim]);
  refuse("does not have the shape (" + expected + ")");
}

void Tensor::require_shape(std::initializer_list<Index> sizes) const {
  require_shape(sizes.begin(), int(sizes.size()));
}

void Tensor::require_dense(bool row_major) const {
  if (is_empty()) return;
  for (int dim = 0; dim < rank; ++dim) {
    Index inside = 1;
    for (int other = 0; other < rank; ++other) {
      const bool tied = row_major || strides[other] == strides[dim];
      if (tied ? other > dim : strides[other] < strides[dim]) inside *= shape[other];
    }
    if (shape[dim] > 1 && strides[dim] != inside) refuse("has gaps or overlaps in memory");
  }
}

std::optional<Index> Tensor::joint_stride(int first, int count) const {
  Index stride = count > 0 ? strides[first + count - 1] : 0, walked = 1;
  for (int dim = first + count - 1; dim >= first && !is_empty(); walked *= shape[dim--]) {
    if (walked == 1) stride = strides[dim];
    if (shape[dim] > 1 && strides[dim] != stride * walked) return std::nullopt;
  }
  return stride;
}

Dtype Tensor::floating_dtype() const {
  if (type == DLDataType{kDLFloat, 32, 1}) return Dtype::kFloat32;
  if (type == DLDataType{kDLBfloat, 16, 1}) return Dtype::kBFloat16;
  if (type == DLDataType{kDLFloat, 16, 1}) return Dtype::kFloat16;
  if (type == kFloat64) return Dtype::kFloat64;
  refuse("is not float16, bfloat16, float32 or float64");
}

}  // namespace bn::binding
