// Works out what all the kernels of a call are given.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

// Also launches the kernels that pack its masks.
Params make_params(const Call& call, const Problem& problem, const Tensors& tensors);

}  // namespace te_attn::flash
