// What a score function reads at run time.
#pragma once

#include "common/arguments.h"

namespace te_attn::flash {

struct ScoreArguments {
  static constexpr int kMaxConstants = 32;

  Tensor captured[kMaxCaptured];          // with axes of size 1 in front
  float* gradients[kMaxCaptured] = {};    // contiguous, and zero at the start
  int64_t constants[kMaxConstants] = {};  // a float's bits are in the lower half
  float input_scale = 1;  // turns a product, or the softcap's tanh of it, into a score
};

}  // namespace te_attn::flash
