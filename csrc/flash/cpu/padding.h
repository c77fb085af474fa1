// Fills the rows of results that belong to no sequence, or that a padding mask hides.
#pragma once

#include "flash/cpu/call.h"

namespace te_attn::flash_cpu {

void fill_padded_outputs(const Call& call);
void fill_padded_gradients(const Call& call, const Gradients& gradients);

}  // namespace te_attn::flash_cpu
