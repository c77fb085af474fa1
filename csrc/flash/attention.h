// Flash attention on a GPU. Matrices have a contiguous last axis and rows aligned to 16 bytes.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

void forward(const Call& call, const Problem& problem, const Inputs& inputs,
             const Outputs& outputs);

// dk and dv may have a multiple of the key heads, each part summing fewer query heads. dsink has
// the statistics' shape and starts as zeros. dbias is as sm80/bias_gradient.cuh describes.
void backward(const Call& call, const Problem& problem, const Inputs& inputs,
              const Outputs& outputs, const Tensor& dout, const Tensor& dlse,
              const Gradients& gradients);

}  // namespace te_attn::flash
