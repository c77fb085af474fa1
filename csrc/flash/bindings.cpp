// te_attn._C.flash
#include <pybind11/stl.h>

#include "bindings/launch.h"
#include "bindings/parts.h"
#include "flash/bindings.h"
#include "flash/score_function.h"
#include "flash/support/support.h"

namespace te_attn::flash {

namespace py = pybind11;

void compile_missing(const Target& target, const Problem& problem, const Tensors& tensors) {
  const std::vector<KernelInstance> kernels = uncompiled_kernels(target, problem, tensors);
  if (kernels.empty()) return;
  std::vector<std::pair<std::string, std::string>> sources;
  for (const KernelInstance& kernel : kernels) sources.push_back(source_of(kernel));
  const py::list images = py::module_::import("te_attn._core.nvrtc.kernels")
                              .attr("compile_kernels")(target.run_time->name, sources);
  for (size_t i = 0; i < kernels.size(); ++i) {
    auto [symbol, cubin] = images[i].cast<std::pair<std::string, std::string>>();
    target.run_time->add(kernels[i], std::move(symbol), std::move(cubin));
  }
}

namespace {

void run_compiling(const Target& target, const Problem& problem, const Tensors& tensors,
                   void* workspace, cudaStream_t stream) {
  try {
    return run(target, problem, tensors, workspace, stream);
  } catch (const NotCompiled&) {
    const py::gil_scoped_acquire locked;
    compile_missing(target, problem, tensors);
  }
  run(target, problem, tensors, workspace, stream);
}

bindings::Kernels kernels_for(const Target& target) {
  return {[=](const Problem& problem, const Tensors& tensors) {
            return workspace_bytes(target, problem, tensors);
          },
          [=](const Problem& problem, const Tensors& tensors, void* workspace, uintptr_t stream) {
            run_compiling(target, problem, tensors, workspace,
                          reinterpret_cast<cudaStream_t>(stream));
          }};
}

// Compiles what a pass lacks, and runs nothing.
bindings::Kernels compiler_for(const Target& target) {
  return {[=](const Problem& problem, const Tensors& tensors) {
            compile_missing(target, problem, tensors);
            return size_t{0};
          },
          [](const Problem&, const Tensors&, void*, uintptr_t) {}};
}

void bind(py::module_& module) {
  py::class_<Target>(module, "Target")
      .def(py::init([](int device, int multiprocessors, int shared_limit, bool is_hopper,
                       bool uses_sm90, bool long_rows, bool one_pass, int key_parts,
                       std::pair<int, int> bias_parts, const std::string& run_time) {
             const Family family = uses_sm90 ? Family::kSm90 : Family::kSm80;
             return Target{device,
                           multiprocessors,
                           shared_limit,
                           is_hopper,
                           family,
                           long_rows,
                           one_pass,
                           key_parts,
                           bias_parts.first,
                           bias_parts.second,
                           RunTimeKernels::named(run_time)};
           }),
           py::arg("device"), py::arg("multiprocessors"), py::arg("shared_limit"),
           py::arg("is_hopper"), py::arg("uses_sm90"), py::arg("long_rows"), py::arg("one_pass"),
           py::arg("key_parts"), py::arg("bias_parts"), py::arg("run_time") = "")
      .def("set_score_function", [](Target& target, std::vector<int64_t> constants,
                                    const std::vector<std::string>& dtypes) {
        ScoreFunction function{std::move(constants), {}};
        for (const std::string& name : dtypes) {
          function.gradient_dtypes.push_back(name == "float16"    ? DType::kFloat16
                                             : name == "bfloat16" ? DType::kBFloat16
                                                                  : DType::kFloat32);
        }
        target.score_function = std::make_shared<ScoreFunction>(std::move(function));
      });

  module.def("kernels", kernels_for);
  module.def("compiler", compiler_for);
  module.def("headers", kernel_headers);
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
