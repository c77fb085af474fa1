// Flash attention on a GPU, run from addresses. Tensors may have any strides and alignment, and a
// pass that has `dout` is a backward. A forward needs no output but `out`.
#pragma once

#include "flash/call.h"
#include "flash/run_time.h"

namespace te_attn::flash {

// Needs no GPU, and throws if no kernel fits. Of the tensors' addresses it reads only whether they
// are null, and their remainders modulo 16; and, if the target allows, whether k and v share
// theirs.
size_t workspace_bytes(const Target& target, const Problem& problem, const Tensors& tensors);

// The kernels of a pass that must be compiled before it runs. This needs no GPU either.
std::vector<KernelInstance> uncompiled_kernels(const Target& target, const Problem& problem,
                                               const Tensors& tensors);

// Throws NotCompiled if there are any. The pass may then be run again.
void run(const Target& target, const Problem& problem, const Tensors& tensors, void* workspace,
         cudaStream_t stream);

// Fills a buffer of packed_mask_bytes(mask) bytes, to be given as Inputs::packed_mask.
void prepare_mask(const Target& target, const Tensor& mask, void* buffer, cudaStream_t stream);

}  // namespace te_attn::flash
