// Reads a bn_ext._spec.call.Call, which is a tuple.
#pragma once

#include "binding/tensor.h"

// Its fields, in order. The import fails if Python's are others.
#define BN_CALL_FIELDS(X)                        \
  X(kActivation, "activation")                   \
  X(kNegativeSlope, "negative_slope")            \
  X(kChannelDim, "channel_dim")                  \
  X(kGhostBatchSize, "ghost_batch_size")         \
  X(kAllowSingleElement, "allow_single_element") \
  X(kFrozen, "frozen")                           \
  X(kRenorm, "renorm")                           \
  X(kDropout, "dropout")                         \
  X(kRunningMean, "running_mean")                \
  X(kRunningVar, "running_var")                  \
  X(kCounter, "num_batches_tracked")             \
  X(kPool, "pool")                               \
  X(kDropoutKey, "dropout_key")                  \
  X(kPaddingMask, "mask")                        \
  X(kLengths, "lengths")                         \
  X(kTraining, "training")                       \
  X(kUpdate, "update")                           \
  X(kMomentum, "momentum")                       \
  X(kEps, "eps")

namespace bn::binding {

class Call {
 public:
#define BN_ENUMERATOR(field, name) field,
  enum Field { BN_CALL_FIELDS(BN_ENUMERATOR) kFieldCount };
#undef BN_ENUMERATOR
#define BN_NAME(field, name) name,
  static constexpr const char* kNames[] = {BN_CALL_FIELDS(BN_NAME)};
#undef BN_NAME
  // The fields before this one are a layer's options.
  static constexpr int kOptionCount = kRunningMean;

  explicit Call(py::handle tuple) : tuple_(tuple) {
    if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != kFieldCount) {
      throw Refusal("call is not a bn_ext._spec.call.Call");
    }
  }

  py::handle operator[](Field field) const { return PyTuple_GET_ITEM(tuple_.ptr(), field); }
  bool has(Field field) const { return !(*this)[field].is_none(); }

  bool flag(Field field) const {
    return checked(PyObject_IsTrue((*this)[field].ptr()), field, " is not a truth value");
  }
  Index integer(Field field) const {
    return checked(PyNumber_AsSsize_t((*this)[field].ptr(), nullptr), field, " is not an integer");
  }
  double number(Field field) const {
    return checked(PyFloat_AsDouble((*this)[field].ptr()), field, " is not a number");
  }

 private:
  template <class Value>
  static Value checked(Value value, Field field, const char* fault) {
    if (value != -1 || !PyErr_Occurred()) return value;
    PyErr_Clear();
    throw Refusal(kNames[field] + std::string(fault));
  }

  py::handle tuple_;
};

}  // namespace bn::binding
