// Builds a Problem from Python's arguments, checking each against the input.
#pragma once

#include "binding/tensor.h"

namespace bn::binding {

// The fields of bn_ext.call.Call, in order.
enum Field {
  kRunningMeanField,
  kRunningVarField,
  kCounterField,
  kMaskField,
  kLengthsField,
  kTrainingField,
  kMomentumField,
  kEpsField,
  kActivationField,
  kNegativeSlopeField,
  kChannelDimField,
  kGhostBatchSizeField,
  kAllowSingleElementField,
  kFieldCount
};

enum class Use { kRead, kUpdate, kFill };

// Each argument that is None stays absent from the problem.
class Request {
 public:
  // Takes what forward and backward share.
  Request(py::handle input, py::handle weight, py::handle bias, py::handle residual,
          py::handle call);

  py::handle field(Field field) const { return PyTuple_GET_ITEM(call_.ptr(), field); }
  bool flag(Field field) const;
  double number(Field field) const;
  DLDevice device() const { return input_.device; }

  // A tensor like the input.
  void set_operand(Operand operand, py::handle object, const char* name);
  Series per_channel(py::handle object, const char* name, Use use);
  // Contiguous float64 of shape (*groups, rows, channels). A `groups` of 0 is read off the tensor.
  // On the CPU, a bytearray of that size will do.
  double* table(py::handle object, const char* name, Index& groups, Index rows) const;
  int64_t* counter() const;

  Problem problem{};

 private:
  Tensor beside_input(py::handle object, const char* name, bool never_negated = false) const;
  View view_of(const Tensor& tensor) const;
  void set_groups();
  void set_activation();
  void set_padding();

  const py::handle call_;
  const Tensor input_;
  int channel_dim_ = 1, first_spatial_dim_ = 2;
  bool has_parameters_ = false;
};

}  // namespace bn::binding
