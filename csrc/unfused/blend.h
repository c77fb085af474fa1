// Context parallelism's merge of a half-precision block into a float32 result, in one pass over
// memory where torch needs two. It serves every backend, and is here because every GPU gets this
// part.
#pragma once

#include <cstdint>

#include "common/arguments.h"

namespace te_attn::unfused {

// result = (1 - share) * result + share * block, over contiguous rows with one share each.
struct Blend {
  float* result;
  const void* block;
  const float* shares;
  int64_t rows;
  int width;  // a multiple of 4
  DType dtype;
};

// Set by blend_cuda.cu when it is linked.
inline void (*launch_blend)(const Blend&, uintptr_t stream) = nullptr;

}  // namespace te_attn::unfused
