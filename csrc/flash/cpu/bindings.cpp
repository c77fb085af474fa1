// te_attn._C.flash_cpu
#include "bindings/launch.h"
#include "bindings/parts.h"
#include "flash/cpu/call.h"

namespace te_attn::bindings {
namespace {

Kernels kernels_for(const std::string& instruction_set) {
  const flash_cpu::TileMath& math = flash_cpu::tile_math(instruction_set);
  return {[](const Problem&, const Tensors&) { return size_t{0}; },  // each thread has its own
          [&math](const Problem& problem, const Tensors& tensors, void*, uintptr_t threads) {
            const flash_cpu::Call call(problem, tensors.inputs, tensors.outputs, math, threads);
            if (tensors.dout) {
              flash_cpu::backward(call, tensors.dout, tensors.dlse, tensors.gradients);
            } else {
              flash_cpu::forward(call);
            }
          }};
}

void bind(py::module_& module) {
  py::list names;
  for (const std::string& name : flash_cpu::instruction_sets()) names.append(name);
  module.attr("instruction_sets") = py::tuple(names);
  module.def("kernels", kernels_for);
}

const RegisterPart kPart("flash_cpu", bind);

}  // namespace
}  // namespace te_attn::bindings
