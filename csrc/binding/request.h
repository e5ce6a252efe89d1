// Builds a Problem from Python's arguments, checking each against the input.
#pragma once

#include <vector>

#include "binding/call.h"
#include "binding/tensor.h"

namespace bn::binding {

enum class Use { kRead, kUpdate, kFill };

// Each argument that is None stays absent from the problem.
class Request {
 public:
  // Takes what forward and backward share.
  Request(py::handle input, py::handle weight, py::handle bias, py::handle residual,
          py::handle call);

  const Call& call() const { return call_; }
  const Tensor& input() const { return input_; }
  DLDevice device() const { return input_.device; }
  int channel_dim() const { return channel_dim_; }

  // A tensor like the input.
  void set_operand(Operand operand, py::handle object, const char* name);
  // The weight, the bias or a gradient of theirs.
  Series parameter(py::handle object, const char* name, Use use);
  void set_running();
  // With batch renormalization, the table of corrections follows that of the statistics.
  Index statistics_groups() const { return problem.groups * (renormalizes() ? 2 : 1); }
  // Whether backward will need the weight and bias of this forward, in one more group of the table.
  bool records_affine() const {
    return call_.has(Call::kActivation) || !call_.flag(Call::kTraining);
  }
  void set_statistics(py::handle object);
  // Contiguous float64 of shape (groups, rows, channels). A `groups` of 0 is read off the tensor.
  double* table(py::handle object, const char* name, Index& groups, Index rows) const;

  Problem problem{};

 private:
  Tensor beside_input(py::handle object, const char* name, bool never_negated = false) const;
  Series per_channel(const Tensor& tensor, Use use) const;
  bool may_accompany_input(Dtype dtype) const;
  // The tensor, or a copy if no one stride walks its `count` dimensions from `first` on.
  Tensor walkable(const Tensor& tensor, int first, int count);
  View view_of(const Tensor& tensor);
  bool renormalizes() const { return call_.has(Call::kRenorm) && call_.flag(Call::kTraining); }
  void set_limits();
  int64_t* counter() const;
  void set_groups();
  void set_activation();
  void set_padding();
  void set_dropout();

  const Call call_;
  const Tensor input_;
  int channel_dim_ = 1, first_spatial_dim_ = 2;
  bool has_parameters_ = false;
  std::vector<py::object> copies_;
};

}  // namespace bn::binding
