// Runs a functor on every index of a grid, and moves values eight at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/arguments.h"
#include "common/cuda_check.h"

namespace te_attn::fused {

struct Grid {
  int size0 = 1, size1 = 1, size2 = 1, size3 = 1;
};

template <typename Index, typename Functor>
__global__ void visit(Grid grid, Index count, Functor functor) {
  const Index index = static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  const Index upper3 = index / grid.size3, upper2 = upper3 / grid.size2;
  functor(upper2 / grid.size1, upper2 % grid.size1, upper3 % grid.size2, index % grid.size3);
}

// Calls functor(i0, i1, i2, i3), with neighbouring threads along the last axis.
template <typename Functor>
void for_each(Grid grid, cudaStream_t stream, const Functor& functor) {
  constexpr int64_t kThreads = 256;
  const int64_t count = int64_t{grid.size0} * grid.size1 * grid.size2 * grid.size3;
  if (count == 0) return;
  const unsigned blocks = ceil_div(count, kThreads);
  if (count <= INT32_MAX) {  // 64-bit division is several times slower
    visit<uint32_t><<<blocks, kThreads, 0, stream>>>(grid, count, functor);
  } else {
    visit<int64_t><<<blocks, kThreads, 0, stream>>>(grid, count, functor);
  }
  check_cuda(cudaGetLastError(), "launch a guard of the fused backend");
}

constexpr int kChunk = 8;

template <typename T>
struct alignas(16) Chunk {
  T values[kChunk];
};

// Calls `function` with a value of the 16-bit type that `dtype` names.
template <typename Function>
void with_half_type(DType dtype, Function function) {
  dtype == DType::kFloat16 ? function(__half{}) : function(__nv_bfloat16{});
}

template <typename Function>
void with_type(DType dtype, Function function) {
  dtype == DType::kFloat32 ? function(float{}) : with_half_type(dtype, function);
}

}  // namespace te_attn::fused
