#include "flash/score_function.h"

#include <algorithm>

#include "flash/support/support.h"

namespace te_attn::flash {
namespace {

// Kernels step along the last axis in 32 bits, and an element has up to 8 bytes.
constexpr int64_t kLargestLastStride = UINT32_MAX / 8;

int64_t leading_elements(const Tensor& tensor) {
  return int64_t{tensor.size[0]} * tensor.size[1] * tensor.size[2];
}

void check_readable(const Tensor& tensor) {
  if (leading_elements(tensor) * tensor.size[3] == 0) {
    throw std::invalid_argument("score_fn reads an empty tensor");
  }
  if (tensor.stride[3] < 0 || tensor.stride[3] > kLargestLastStride ||
      leading_elements(tensor) > INT32_MAX) {
    throw std::length_error(
        "score_fn reads a tensor whose strides are too large; make it contiguous");
  }
}

}  // namespace

ScoreBinding::ScoreBinding(const Call& call, const Tensors& tensors, Params& params)
    : call_(call), captured_(tensors.captured) {
  const ScoreFunction* function = call.target.score_function.get();
  if (!function) return;
  if (function->constants.size() > ScoreArguments::kMaxConstants ||
      function->gradient_dtypes.size() > kMaxCaptured) {
    throw std::length_error("score_fn reads more than a kernel has room for");
  }
  ScoreArguments& arguments = arguments_.emplace();
  std::copy(function->constants.begin(), function->constants.end(), arguments.constants);
  for (size_t slot = 0; slot < function->gradient_dtypes.size(); ++slot) {
    const Tensor& tensor = arguments.captured[slot] = captured_.values[slot];
    check_readable(tensor);
    if (!captured_.gradients[slot]) continue;
    arguments.gradients[slot] =
        call.allocate_zeros<float>(leading_elements(tensor) * tensor.size[3]);
  }
  const Problem& problem = params.problem;
  arguments.input_scale = params.features & kSoftcap ? problem.softcap : problem.scale;
  params.score_on_host = &arguments;
}

void ScoreBinding::finish_gradients() const {
  for (int slot = 0; arguments_ && slot < kMaxCaptured; ++slot) {
    if (!arguments_->gradients[slot]) continue;
    const Tensor& like = captured_.values[slot];
    const Tensor sums{arguments_->gradients[slot],
                      {0, 0, like.size[3], 1},
                      {1, 1, static_cast<int>(leading_elements(like)), like.size[3]}};
    sum_parts(call_, sums, captured_.gradients[slot],
              call_.target.score_function->gradient_dtypes[slot]);
  }
}

unsigned trained_slots(const ScoreArguments& arguments, Pass pass) {
  unsigned slots = 0;
  for (int slot = 0; makes_dk(pass) && slot < kMaxCaptured; ++slot) {
    slots |= unsigned{arguments.gradients[slot] != nullptr} << slot;
  }
  return slots;
}

}  // namespace te_attn::flash
