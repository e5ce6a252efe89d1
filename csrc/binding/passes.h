// Forward and backward as Python calls them. bn_ext/_C.pyi describes each.
#pragma once

#include "binding/torch_api.h"

namespace bn::binding {

using py::handle;

py::tuple forward(handle input, handle weight, handle bias, handle residual, handle call);
py::object infer(handle input, handle weight, handle bias, handle residual, handle call);
py::object reapply(handle input, handle weight, handle bias, handle residual, handle call,
                   handle statistics);
void update(handle input, handle weight, handle bias, handle residual, handle call,
            handle statistics);
py::tuple backward(handle input, handle weight, handle bias, handle residual, handle call,
                   handle statistics, handle grad_output, const py::sequence& needed,
                   handle bias_dtype, handle gradient_sums, bool input_is_output);

void forward_into(handle input, handle weight, handle bias, handle residual, handle call,
                  handle output, handle statistics, handle rank_statistics);

uint64_t kernel_calls();

}  // namespace bn::binding
