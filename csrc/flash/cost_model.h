// A rough model of Hopper's kernels, which chooses among tiles and splits a forward's keys.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

// Dropout and the skipping of masked tiles both need a row tile to be of one head.
inline int packed_heads(const Params& params, const Kernel& kernel) {
  return kernel.pass == Pass::kDecode && !params.inputs.seed && !params.mask ? int{params.group}
                                                                             : 1;
}

// The persistent blocks of an sm90 kernel.
inline int most_blocks(const Target& target, const Kernel& kernel) {
  return target.multiprocessors * kernel.resident_blocks;
}

// How many keys one row tile sees, at the most.
int keys_per_tile(const Problem& problem, const Kernel& kernel);

// How many row tiles there are in all. An estimate, where lengths are on the device.
int64_t row_tiles(const Target& target, const Params& params, const Kernel& kernel);

// How many works share the keys of one row tile; 1 unless the kernel decodes.
int key_splits(const Target& target, const Params& params, const Kernel& kernel);

// In microseconds, but only good for comparing kernels of the sm90 family on one problem.
double estimated_time(const Target& target, const Params& params, const Kernel& kernel);

}  // namespace te_attn::flash
