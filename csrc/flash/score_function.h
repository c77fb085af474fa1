// The host's part of a call with a score function. tile/score_function.cuh has the kernel's.
#pragma once

#include <optional>
#include <vector>

#include "flash/call.h"

namespace te_attn::flash {

// What Python knows of it, beside the source that is in Target::run_time.
struct ScoreFunction {
  std::vector<int64_t> constants;
  std::vector<DType> gradient_dtypes;  // of each captured tensor
};

// The first argument of a kernel with a score function.
struct ScoredParams {
  Params params;
  ScoreArguments score;
};

// Holds the function's arguments while one pass is launched, if the call has a function.
class ScoreBinding {
 public:
  ScoreBinding(const Call& call, const Tensors& tensors, Params& params);
  ScoreBinding(const ScoreBinding&) = delete;

  // Rounds the captured tensors' gradients from their sums.
  void finish_gradients() const;

 private:
  const Call& call_;
  const CapturedTensors& captured_;
  std::optional<ScoreArguments> arguments_;
};

// A bit for each captured tensor whose gradient this pass adds up.
unsigned trained_slots(const ScoreArguments& arguments, Pass pass);

}  // namespace te_attn::flash
