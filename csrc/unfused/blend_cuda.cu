// The blend on the GPU: four elements per thread.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/cuda_check.h"
#include "unfused/blend.h"

namespace te_attn::unfused {
namespace {

constexpr int kThreads = 256, kCount = 4;

template <typename T>
struct alignas(kCount * sizeof(T)) Run {
  T value[kCount];
};

template <typename Element>
__global__ void blend_kernel(const Blend blend) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int runs_per_row = blend.width / kCount;
  if (index >= blend.rows * runs_per_row) return;
  const float* shares = blend.shares + index / runs_per_row;

  // All loads start before any is needed.
  Run<float> result;
  Run<Element> blocks[Blend::kMostBlocks];
  if (!blend.is_blank) result = reinterpret_cast<const Run<float>*>(blend.result)[index];
  TE_UNROLL
  for (int n = 0; n < Blend::kMostBlocks; ++n) {
    if (n < blend.count) blocks[n] = static_cast<const Run<Element>*>(blend.blocks[n])[index];
  }

  TE_UNROLL
  for (int i = 0; i < kCount; ++i) result.value[i] = blend.is_blank ? 0 : *shares * result.value[i];
  TE_UNROLL
  for (int n = 0; n < Blend::kMostBlocks; ++n) {
    if (n >= blend.count) continue;
    const float share = shares[(1 + n) * blend.rows];
    TE_UNROLL
    for (int i = 0; i < kCount; ++i)
      result.value[i] += share * static_cast<float>(blocks[n].value[i]);
  }
  reinterpret_cast<Run<float>*>(blend.result)[index] = result;
}

void launch(const Blend& blend, uintptr_t stream) {
  void (*kernel)(Blend) = blend_kernel<__nv_bfloat16>;
  if (blend.dtype == DType::kFloat16) kernel = blend_kernel<__half>;
  const int64_t blocks = ceil_div<int64_t>(blend.rows * (blend.width / kCount), kThreads);
  kernel<<<static_cast<unsigned>(blocks), kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(
      blend);
  check_cuda(cudaGetLastError(), "launch the merge of two partial results");
}

const bool registered = (launch_blend = launch, true);

}  // namespace
}  // namespace te_attn::unfused
