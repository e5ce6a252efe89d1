// A torch tensor, read through DLPack.
#pragma once

#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>

#include "binding/torch_api.h"
#include "core/problem.h"

namespace bn::binding {

// The kernels cannot take the call. It is thrown before any memory is written.
struct Refusal : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

constexpr DLDataType kBool{kDLBool, 8, 1}, kInt64{kDLInt, 64, 1}, kFloat64{kDLFloat, 64, 1};

class Tensor {
 public:
  static constexpr int kMaxRank = 8;

  // Refuses anything but a plain tensor whose values lie in memory as they are. Asking whether it
  // is lazily negated is slow, and is left out where it is `never_negated`.
  Tensor(py::handle object, const char* name, bool never_negated = false);

  [[noreturn]] void refuse(const std::string& fault) const;
  void require_device(DLDevice expected) const;
  void require_type(DLDataType expected, const char* fault) const;
  void require_shape(const Index* sizes, int count) const;
  void require_shape(std::initializer_list<Index> sizes) const;
  // No gaps, and no element twice. In `row_major` order, or in any.
  void require_dense(bool row_major) const;
  Dtype floating_dtype() const;
  // The one stride that walks `count` dimensions from `first` on, if there is one.
  std::optional<Index> joint_stride(int first, int count) const;

  bool is_empty() const;

  py::handle object;
  char* data;  // never null, not even if there are no elements
  DLDevice device;
  DLDataType type;
  int rank;
  Index shape[kMaxRank], strides[kMaxRank];

 private:
  const char* name_;
};

}  // namespace bn::binding
