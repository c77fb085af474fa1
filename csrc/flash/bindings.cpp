// te_attn._C.flash
#include "bindings/launch.h"
#include "bindings/parts.h"
#include "flash/attention.h"
#include "flash/support/support.h"

namespace te_attn::flash {
namespace {

namespace py = pybind11;

bindings::Kernels kernels_for(const Target& target) {
  return {[=](const Problem& problem, const Tensors& tensors) {
            return workspace_bytes(target, problem, tensors);
          },
          [=](const Problem& problem, const Tensors& tensors, void* workspace, uintptr_t stream) {
            run(target, problem, tensors, workspace, reinterpret_cast<cudaStream_t>(stream));
          }};
}

void bind(py::module_& module) {
  py::class_<Target>(module, "Target")
      .def(py::init([](int device, int multiprocessors, int shared_limit, bool is_hopper,
                       bool uses_sm90, bool long_rows, bool one_pass, int key_parts,
                       std::pair<int, int> bias_parts) {
             const Family family = uses_sm90 ? Family::kSm90 : Family::kSm80;
             return Target{device,           multiprocessors,  shared_limit, is_hopper,
                           family,           long_rows,        one_pass,     key_parts,
                           bias_parts.first, bias_parts.second};
           }),
           py::arg("device"), py::arg("multiprocessors"), py::arg("shared_limit"),
           py::arg("is_hopper"), py::arg("uses_sm90"), py::arg("long_rows"), py::arg("one_pass"),
           py::arg("key_parts"), py::arg("bias_parts"));

  module.def("kernels", kernels_for);
  module.def("packed_mask_bytes", &packed_mask_bytes);
  module.def(
      "pack_mask",
      [](const Target& target, uintptr_t stream, const Tensor& mask, const Tensor& buffer) {
        prepare_mask(target, mask, buffer.data, reinterpret_cast<cudaStream_t>(stream));
      },
      py::call_guard<py::gil_scoped_release>());
}

const bindings::RegisterPart registered("flash", bind);

}  // namespace
}  // namespace te_attn::flash
