// The small kernels that change a matrix's encoding.
#pragma once

#include "flash/support/support.h"

namespace te_attn::flash {

// Puts rounded q and k in place of those given, which must have aligned rows of up to 256. They are
// int8 levels, two to a column, with their descales; or else the 16-bit values that those stand
// for.
void quantize(const Call& call, const Problem& problem, Inputs& inputs, int tile_keys,
              bool gives_levels);

// Contiguous copies, in scratch, of an e4m3 matrix whose width is a multiple of 16.
Tensor copy_e4m3(const Call& call, const Tensor& matrix);
Tensor widen_e4m3(const Call& call, const Tensor& matrix, DType dtype);

}  // namespace te_attn::flash
