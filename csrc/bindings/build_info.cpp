// Tells Python which parts this build holds, and for which GPU architectures.
#include <pybind11/stl.h>

#include <vector>

#include "bindings/parts.h"

namespace te_attn::bindings {
namespace {

void bind(py::module_& module) {
  module.attr("parts") = py::str(TE_ATTN_PARTS).attr("split")();
  module.attr("binary") = std::vector<int>{TE_ATTN_BINARY_ARCHS};
  module.attr("ptx") = std::vector<int>{TE_ATTN_PTX_ARCHS};
  module.attr("cuda_version") = TE_ATTN_CUDA_VERSION;
#ifdef TE_ATTN_DEBUG
  module.attr("debug") = true;
#else
  module.attr("debug") = false;
#endif
}

const RegisterPart part("build", &bind);

}  // namespace
}  // namespace te_attn::bindings
