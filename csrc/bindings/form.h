// All that a call's tensors decide but their values and addresses, as a key for a cache.
#pragma once

#include "bindings/layout.h"

namespace te_attn::bindings {

// A function of a tuple. It gives bytes, or None unless each item is None, an integer, or a tensor
// of one of `tensor_types` with memory on the CPU or a GPU. For a GPU, the form includes what
// `current_device` says. With `reads_flags` it includes requires_grad, and a lazily negated or
// zeroed tensor has none.
py::cpp_function form_reader(py::tuple tensor_types, py::object current_device, bool reads_flags);

}  // namespace te_attn::bindings
