// Which calls the sliced family serves, and with which of its kernels.
#pragma once

#include "flash/call.h"

namespace te_attn::flash::sliced {

constexpr int kWidestWholeHead = 256;  // whose results fit a warp's registers

// Whether v is the first columns of k.
bool has_values_in_keys(const Target& target, const Inputs& inputs);

bool serves(const Target& target, const Problem& problem, const Inputs& inputs, Pass pass);

// What this family asks of a kernel, beyond its head sizes, features and shared memory.
bool suits(const Kernel& kernel, const Target& target, const Params& params);

// Whether to pack heads and split keys, in place of this forward.
bool should_decode(const Target& target, const Params& params, const Kernel& forward);

// How many blocks share the keys of one row tile of a decoding kernel.
int key_splits(const Target& target, const Params& params, const Kernel& kernel);

}  // namespace te_attn::flash::sliced
