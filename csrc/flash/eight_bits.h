// Turns a call's 8-bit inputs, or those that it lets us quantise, into what the kernels read. To
// them an 8-bit matrix is a 16-bit one of half the width.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

// For a problem with e4m3 inputs. The queries are widened unless an 8-bit product takes them.
void prepare_e4m3(const Call& call, Problem& problem, Tensors& tensors);

// For a problem with `fp8`, whose q and k have aligned rows. A forward gets int8, and a backward
// the same values in 16 bits.
void prepare_int8(const Call& call, Problem& problem, Tensors& tensors);

}  // namespace te_attn::flash
