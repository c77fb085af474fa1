// te_attn._C.unfused. A stream of None means the CPU.
#include <tuple>

#include "bindings/parts.h"
#include "unfused/blend.h"
#include "unfused/softmax.h"

namespace te_attn::unfused {
namespace {

namespace py = pybind11;
using bindings::read_pointer;

static_assert(sizeof(Sequence) == 8 * sizeof(int), "Python reads a sequence as int32 [2, 4]");

const CudaLaunchers& cuda() {
  if (!cuda_launchers.run) throw std::runtime_error("this build of te_attn has no CUDA code");
  return cuda_launchers;
}

void measure(const Problem& problem, const Inputs& inputs, const Tensor& spans, py::handle stream) {
  auto* sequences = static_cast<Sequence*>(spans.data);
  if (stream.is_none()) return measure_on_cpu(problem, inputs, sequences);
  cuda().measure(problem, inputs, sequences, stream.cast<uintptr_t>());
}

// `origin` is the block's first sequence, row and key.
Step step_of(const Problem& problem, const Inputs& inputs, const Outputs& outputs,
             const Tensor& spans, const Tensor& placement, std::tuple<int, int, int> origin,
             const Tensor& scores, py::handle probs) {
  Step step{problem, inputs, outputs};
  Block& block = step.block;
  block.tiles = scores.size[0], block.rows = scores.size[2], block.keys = scores.size[3];
  std::tie(block.first_sequence, block.first_row, block.first_key) = origin;
  block.placement = static_cast<const int*>(placement.data);
  block.sequences = static_cast<const Sequence*>(spans.data);
  const bool widened = probs.attr("element_size")().cast<int>() == 4;
  step.operand_dtype = widened ? DType::kFloat32 : problem.dtype;
  step.scores = scores.data;
  step.probs = read_pointer(probs);
  return step;
}

void make_backward(Step& step, const Tensor& dlse, py::handle dprobs, py::handle dscores,
                   py::handle delta) {
  step.is_backward = true;
  step.dlse = dlse;
  step.dprobs = read_pointer(dprobs);
  step.dscores = read_pointer(dscores);
  step.delta = read_pointer(delta);
}

void run(const Step& step, py::handle stream, int threads) {
  if (!stream.is_none()) return cuda().run(step, stream.cast<uintptr_t>());
  py::gil_scoped_release released;
  run_on_cpu(step, threads);
}

void blend(const Tensor& result, bool is_blank, py::list blocks, const Tensor& shares,
           bool is_float16, uintptr_t stream) {
  if (!launch_blend) throw std::runtime_error("this build of te_attn has no CUDA code");
  if (blocks.size() > Blend::kMostBlocks) throw py::value_error("too many blocks for one blend");
  Blend call{result.at<float>(0), is_blank};
  for (py::handle block : blocks) call.blocks[call.count++] = read_pointer(block);
  call.shares = shares.at<float>(0);
  call.rows = int64_t{result.size[0]} * result.size[1] * result.size[2];
  call.width = result.size[3];
  call.dtype = is_float16 ? DType::kFloat16 : DType::kBFloat16;
  launch_blend(call, stream);
}

const bindings::RegisterPart part("unfused", [](py::module_& module) {
  py::class_<Step>(module, "Step")
      .def(py::init(&step_of), py::keep_alive<1, 6>(), py::keep_alive<1, 8>())  // placement, scores
      .def("make_backward", &make_backward)
      .def("run", &run);
  module.def("measure", &measure);
  module.def("blend", &blend);
});

}  // namespace
}  // namespace te_attn::unfused
