// te_attn._C.flash_cpu
#include "bindings/parts.h"
#include "bindings/repeater.h"
#include "flash/cpu/call.h"

namespace te_attn::bindings {
namespace {

using flash_cpu::Call;
using flash_cpu::tile_math;

void forward(const Problem& problem, const Inputs& inputs, const Outputs& outputs,
             const std::string& instruction_set, int threads) {
  flash_cpu::forward(Call(problem, inputs, outputs, tile_math(instruction_set), threads));
}

void backward(const Problem& problem, const Inputs& inputs, const Outputs& outputs,
              const Tensor& dout, const Tensor& dlse, const Gradients& gradients,
              const std::string& instruction_set, int threads) {
  const Call call(problem, inputs, outputs, tile_math(instruction_set), threads);
  flash_cpu::backward(call, dout, dlse, gradients);
}

Launch launch_for(const Problem& problem, const std::string& instruction_set,
                  py::object count_threads) {
  return {[=](const Tensors& tensors) {
    const auto& [inputs, outputs, dout, dlse, gradients] = tensors;
    const int threads = count_threads().cast<int>();
    const py::gil_scoped_release release;
    if (dout) {
      backward(problem, inputs, outputs, dout, dlse, gradients, instruction_set, threads);
    } else {
      forward(problem, inputs, outputs, instruction_set, threads);
    }
  }};
}

void bind(py::module_& module) {
  py::list names;
  for (const std::string& name : flash_cpu::instruction_sets()) names.append(name);
  module.attr("instruction_sets") = py::tuple(names);
  module.def("launch", launch_for);
  module.def("forward", forward, py::call_guard<py::gil_scoped_release>());
  module.def("backward", backward, py::call_guard<py::gil_scoped_release>());
}

const RegisterPart kPart("flash_cpu", bind);

}  // namespace
}  // namespace te_attn::bindings
