// All that a call's tensors decide but their values and addresses, as a key for a cache.
#pragma once

#include "bindings/casters.h"

namespace te_attn::bindings {

// Bytes, or None unless each value is None, an integer, or a tensor of one of `tensor_types` that
// a kernel can read. It is written in C++ because every call pays for it.
py::object form_of(const py::tuple& values, const py::tuple& tensor_types);

}  // namespace te_attn::bindings
