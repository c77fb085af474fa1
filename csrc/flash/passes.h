// The launches that make up a forward and a backward. Matrices have contiguous rows that are whole
// numbers of aligned 16-byte chunks.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

void forward(const Call& call, const Problem& problem, const Tensors& tensors);
void backward(const Call& call, const Problem& problem, const Tensors& tensors);

}  // namespace te_attn::flash
