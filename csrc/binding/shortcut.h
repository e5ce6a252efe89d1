// An ordinary eager call, from the layer to its output without returning to Python's routing.
//
// Each function gives None for any other call, having changed nothing. bn_ext/routing/router.py
// then takes it, and knows all the cases.
#pragma once

#include "binding/torch_api.h"

namespace bn::binding {

using py::handle;

// Whether no mode, transform or tracer would miss a call that goes past torch's dispatcher.
bool is_unwatched();

py::object try_call(handle input, handle weight, handle bias, handle residual, handle call);
// `fused` is None, or the activation and the negative slope that replace the layer's.
py::object try_layer(handle layer, handle input, handle mask, handle lengths, handle residual,
                     handle fused);

}  // namespace bn::binding
