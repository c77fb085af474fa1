// What flash needs of Python.
#pragma once

#include "flash/attention.h"

namespace te_attn::flash {

// Has Python compile the kernels that a pass lacks, or find them on disk. Needs the GIL.
void compile_missing(const Target& target, const Problem& problem, const Tensors& tensors);

}  // namespace te_attn::flash
