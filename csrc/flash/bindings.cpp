// te_attn._C.flash
#include "bindings/parts.h"
#include "bindings/repeater.h"
#include "flash/attention.h"
#include "flash/support/support.h"

namespace te_attn::flash {
namespace {

namespace py = pybind11;

// `allocate` takes a number of bytes and gives a tensor. The call keeps each until it is destroyed.
Call make_call(const Target& target, uintptr_t stream, py::handle allocate) {
  // A new thread has no context until it asks for one, and encoding a tensor map does not ask.
  check_cuda(cudaSetDevice(target.device), "select the device");
  return {target, reinterpret_cast<cudaStream_t>(stream),
          [allocate, scratch = py::list()](size_t bytes) mutable {
            const py::object tensor = allocate(bytes);
            scratch.append(tensor);
            return bindings::read_pointer(tensor);
          }};
}

bindings::Launch launch_for(const Target& target, py::object current_stream, py::object allocate,
                            const Problem& problem) {
  return {[=](const bindings::Tensors& tensors) {
    const auto& [inputs, outputs, dout, dlse, gradients] = tensors;
    const Call call = make_call(target, current_stream(target.device).cast<uintptr_t>(), allocate);
    if (dout) {
      backward(call, problem, inputs, outputs, dout, dlse, gradients);
    } else {
      forward(call, problem, inputs, outputs);
    }
  }};
}

void bind(py::module_& module) {
  py::class_<Target>(module, "Target")
      .def(py::init([](int device, int multiprocessors, int shared_limit, bool is_hopper,
                       bool uses_sm90, bool long_rows, bool one_pass) {
             const Family family = uses_sm90 ? Family::kSm90 : Family::kSm80;
             return Target{device, multiprocessors, shared_limit, is_hopper,
                           family, long_rows,       one_pass};
           }),
           py::arg("device"), py::arg("multiprocessors"), py::arg("shared_limit"),
           py::arg("is_hopper"), py::arg("uses_sm90"), py::arg("long_rows"), py::arg("one_pass"));

  module.def("forward", [](const Target& target, uintptr_t stream, py::handle allocate,
                           const Problem& problem, const Inputs& inputs, const Outputs& outputs) {
    forward(make_call(target, stream, allocate), problem, inputs, outputs);
  });
  module.def("backward", [](const Target& target, uintptr_t stream, py::handle allocate,
                            const Problem& problem, const Inputs& inputs, const Outputs& outputs,
                            const Tensor& dout, const Tensor& dlse, const Gradients& gradients) {
    backward(make_call(target, stream, allocate), problem, inputs, outputs, dout, dlse, gradients);
  });
  module.def("launch", launch_for);
  module.def("packed_mask_bytes", &packed_mask_bytes);
  module.def("pack_mask", [](const Target& target, uintptr_t stream, const Tensor& mask,
                             const Tensor& buffer) {
    pack_mask(make_call(target, stream, py::none()), mask, view_packed_mask(mask, buffer.data));
  });
}

const bindings::RegisterPart registered("flash", bind);

}  // namespace
}  // namespace te_attn::flash
