// Runs a pass again on other tensors of the same form, of which it reads only the addresses.
#pragma once

#include <functional>

#include "bindings/casters.h"

namespace te_attn::bindings {

// A backend's pass, with all but its tensors fixed. It is called with the GIL held.
struct Launch {
  std::function<void(const Tensors&)> run;
};

// A function from a new `given` to new `results`, each made by its allocator or else None.
//
// Those two tuples hold the tensors that `tensors` are views of: the inputs in the order of
// FLAT_NAMES in te_attn/_ops/layout.py, then the rest of Tensors. Packed keys or values have None
// there, and lie in the holder before them.
py::cpp_function repeater(Launch launch, const Tensors& tensors, const py::tuple& given,
                          const py::tuple& results, py::tuple allocators);

}  // namespace te_attn::bindings
