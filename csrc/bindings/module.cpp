// The extension's entry point, and the description of a problem that all its parts share.
#include <string>

#include "bindings/cache_key.h"
#include "bindings/fields.h"
#include "bindings/launch.h"
#include "bindings/parts.h"

namespace te_attn::bindings {
namespace {

DType dtype_named(const std::string& name) {
  if (name == "float16") return DType::kFloat16;
  if (name == "bfloat16") return DType::kBFloat16;
  if (name == "float32") return DType::kFloat32;
  if (name == "float64") return DType::kFloat64;
  throw py::value_error("no kernel takes the dtype " + name);
}

int window_bound(int64_t bound) {
  return bound < 0 ? kUnbounded : static_cast<int>(smaller<int64_t>(bound, kUnbounded));
}

}  // namespace

Problem read_problem(const Fields& source) {
  const auto integer = [&](const char* name) { return source.count(name); };
  const auto real = [&](const char* name) { return source.real(name); };
  const auto flag = [&](const char* name) { return source.flag(name); };
  const auto text = [&](const char* name) { return source.text(name); };
  const auto extent = [&](const char* format, const char* length, const char* tokens) {
    const bool packed = text(format) == "thd";
    return Extent{integer(packed ? tokens : length), integer(length), packed};
  };
  const std::vector<int64_t> window = source.integers("window");

  Problem problem;
  problem.dtype = dtype_named(text("dtype"));
  if (flag("has_bias_tensor")) problem.bias_dtype = dtype_named(text("bias_dtype"));
  if (const std::string e4m3 = text("e4m3"); !e4m3.empty()) {
    problem.encoding = e4m3 == "kv" ? Encoding::kE4m3Cache : Encoding::kE4m3;
  }
  problem.batch = integer("batch");
  problem.heads = integer("heads");
  problem.kv_heads = integer("kv_heads");
  problem.head_qk = integer("head_qk");
  problem.head_v = integer("head_v");
  problem.q = extent("q_format", "seq_q", "tokens_q");
  problem.kv = extent("kv_format", "seq_kv", "tokens_kv");
  problem.window_left = window_bound(window.at(0));
  problem.window_right = window_bound(window.at(1));
  problem.bottom_right = flag("bottom_right");
  problem.scale = real("scale");
  problem.bias_scale = real("bias_scale");
  problem.softcap = real("softcap");
  problem.dropout = real("dropout");
  problem.dropout_step = !flag("shares_dropout");
  problem.head_offset = integer("head_offset");
  problem.batch_offset = integer("batch_offset");
  problem.deterministic = flag("deterministic");
  problem.precise = flag("precise");
  problem.batch_invariant = flag("batch_invariant");
  problem.fp8 = flag("fp8");
  return problem;
}

PYBIND11_MODULE(_C, module) {
  py::class_<Problem>(module, "Problem").def(py::init([](py::handle source) {
    return read_problem(PythonFields(source));
  }));
  py::class_<Kernels>(module, "Kernels");
  py::class_<OperandSlots>(module, "OperandSlots").def(py::init<py::dict, py::dict>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<Kernels, Problem, py::object, OperandSlots, py::object, py::object>())
      .def("forward", &Launch::forward)
      .def("backward", &Launch::backward);
  module.def("key_reader", [](py::tuple types, py::tuple tests, py::dict holders, int saved) {
    return key_reader({types, tests, holders, saved});
  });
  for (const Part& part : parts()) {
    py::module_ submodule = module.def_submodule(part.name);
    part.bind(submodule);
  }
}

}  // namespace te_attn::bindings
