// An ordinary eager call, from the layer to its output without returning to Python's routing.
//
// Each function gives None for any other call, having changed nothing. bn_ext/_dispatch/route.py
// then takes it, and knows all the cases.
#pragma once

#include "binding/torch_api.h"

namespace bn::binding {

using py::handle;

// Whether no mode, transform or tracer would miss a call that goes past torch's dispatcher.
bool is_unwatched();

// `differentiate` is the `apply` of the autograd function.
py::object try_call(handle input, handle weight, handle bias, handle residual, handle call,
                    handle differentiate);
// `fused`, an activation with its negative slope, and `dropout` replace the layer's unless None.
py::object try_layer(handle layer, handle input, handle mask, handle lengths, handle residual,
                     handle fused, handle dropout, handle differentiate);

}  // namespace bn::binding
