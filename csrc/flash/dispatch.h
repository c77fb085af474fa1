// Finds the kernel for a pass, and runs it.
#pragma once

#include "flash/support/support.h"

namespace te_attn::flash {

// Null if the pass has no kernel of its own at this head size, or none that fits the device.
CatalogueEntry* find_kernel(const Call& call, const Params& params, Pass pass);
CatalogueEntry& require_kernel(const Call& call, const Params& params, Pass pass);

// Null if the ordinary forward would be as fast.
CatalogueEntry* find_decoding_kernel(const Call& call, const Params& params);

// The shared memory that a kernel is launched with.
int launched_shared_bytes(const Kernel& kernel);

// Launches a kernel whose schedule, if it follows one, is prepared.
void launch_kernel(const Call& call, Params& params, CatalogueEntry& kernel, int64_t works);

}  // namespace te_attn::flash
