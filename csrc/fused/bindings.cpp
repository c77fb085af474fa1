// te_attn._C.fused: cuDNN plans, and the guards around them.
#include <pybind11/stl.h>

#include "bindings/parts.h"
#include "fused/guards.h"
#include "fused/plan.h"

namespace te_attn::fused {
namespace {

namespace py = pybind11;
using OperandFields =
    std::tuple<std::string, std::string, std::vector<int64_t>, std::vector<int64_t>>;
using SideFields = std::tuple<int, Tensor, Tensor, Tensor, std::vector<int64_t>>;

template <typename Struct, typename Fields>
Struct from_fields(const Fields& fields) {
  return std::apply([](const auto&... field) { return Struct{field...}; }, fields);
}

cudaStream_t as_stream(uintptr_t stream) { return reinterpret_cast<cudaStream_t>(stream); }

Options read_options(const py::object& source) {
  Options options;
  const auto read = [&](const char* name, auto& field) {
    field = source.attr(name).cast<std::decay_t<decltype(field)>>();
  };
  read("scale", options.scale);
  read("softcap", options.softcap);
  read("dropout", options.dropout);
  read("window_left", options.window_left);
  read("window_right", options.window_right);
  read("bottom_right", options.bottom_right);
  read("custom_scores", options.custom_scores);
  read("deterministic", options.deterministic);
  read("tokens_q", options.tokens_q);
  read("tokens_kv", options.tokens_kv);
  return options;
}

Plan build_plan(const std::vector<OperandFields>& fields, const py::object& source) {
  std::vector<Operand> operands;
  for (const OperandFields& operand : fields) operands.push_back(from_fields<Operand>(operand));
  const Options options = read_options(source);
  const py::gil_scoped_release release;
  return Plan(operands, options);
}

void bind_plan(py::module_& module) {
  py::register_exception<BuildError>(module, "BuildError", PyExc_RuntimeError);
  py::class_<Plan>(module, "Plan")
      .def(py::init(&build_plan))
      .def_property_readonly("workspace_bytes", &Plan::workspace_bytes)
      .def(
          "run",
          [](const Plan& plan, const std::vector<uintptr_t>& pointers, uintptr_t workspace,
             uintptr_t stream) {
            plan.run(pointers, reinterpret_cast<void*>(workspace), as_stream(stream));
          },
          py::call_guard<py::gil_scoped_release>());
}

void bind_guards(py::module_& module) {
  module.def("locate_rows", [](const Problem& problem, const Inputs& inputs, const SideFields& q,
                               const SideFields& kv, uintptr_t stream) {
    locate_rows(problem, inputs, from_fields<Side>(q), from_fields<Side>(kv), as_stream(stream));
  });
  module.def("copy_live_rows", [](const Problem& problem, Tensor source, Tensor target,
                                  Tensor states, Tensor residual, Tensor shifts, uintptr_t stream) {
    copy_live_rows(problem.dtype, source, target, states, residual, shifts, as_stream(stream));
  });
  module.def("clear_dead_rows", [](Tensor tensor, Tensor states, uintptr_t stream) {
    clear_dead_rows(tensor, states, as_stream(stream));
  });
  module.def("stage_bias",
             [](const Problem& problem, const Inputs& inputs, Tensor states_q, Tensor states_kv,
                Tensor target, bool is_float32, Tensor shifts, uintptr_t stream) {
               stage_bias(problem, inputs, states_q, states_kv, target,
                          is_float32 ? DType::kFloat32 : problem.dtype, shifts, as_stream(stream));
             });
  module.def("finish_forward", [](Tensor peak, Tensor sum, Tensor shifts, Tensor states,
                                  Tensor sink, const Outputs& outputs, uintptr_t stream) {
    finish_forward(peak, sum, shifts, states, sink, outputs, as_stream(stream));
  });
  module.def("prepare_backward",
             [](const Problem& problem, const Outputs& outputs, Tensor dout, Tensor shifts,
                Tensor states, Tensor sink, Tensor lse, Tensor dsink_shares, uintptr_t stream) {
               prepare_backward(problem.dtype, outputs, dout, shifts, states, sink, lse,
                                dsink_shares, as_stream(stream));
             });
}

const bindings::RegisterPart part("fused", [](py::module_& module) {
  bind_plan(module);
  bind_guards(module);
});

}  // namespace
}  // namespace te_attn::fused
