// Context parallelism's merge of half-precision blocks into a float32 result, in one pass over
// memory. It serves every backend, and is here because every GPU gets this part.
#pragma once

#include <cstdint>

#include "common/arguments.h"

namespace te_attn::unfused {

// Sums the result so far and the blocks, weighing each of their contiguous rows by its share.
struct Blend {
  static constexpr int kMostBlocks = 4;

  float* result;
  bool is_blank;  // there is no result so far
  const void* blocks[kMostBlocks];
  int count;
  const float* shares;  // [1 + count, rows]; the result's come first
  int64_t rows;
  int width;  // a multiple of 4
  DType dtype;
};

// Set by blend_cuda.cu when it is linked.
inline void (*launch_blend)(const Blend&, uintptr_t stream) = nullptr;

}  // namespace te_attn::unfused
