// Copies a 16-bit bias into rows that TMA can read.
#include <algorithm>

#include "flash/support/support.h"
#include "flash/tile/ptx.cuh"

namespace te_attn::flash {
namespace {

constexpr int kThreads = 256, kChunk = 8;

// The copy's chunks. Its axes are in the order of the source's strides, so that threads side by
// side read elements side by side even if the source is a permuted view.
struct Chunks {
  struct Axis {
    uint32_t count;
    int64_t source_step, target_step;
    bool is_keys;
  } axes[4];
  uint32_t count;
};

__global__ void __launch_bounds__(kThreads)
    copy_bias_kernel(const __grid_constant__ Tensor bias, uint16_t* target,
                     const __grid_constant__ Chunks chunks) {
  wait_for_previous_kernel();
  uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= chunks.count) return;
  const uint16_t* source = static_cast<const uint16_t*>(bias.data);
  int keys_left = 0;
  TE_UNROLL
  for (const Chunks::Axis& axis : chunks.axes) {
    const uint32_t at = index % axis.count;
    index /= axis.count;
    source += at * axis.source_step, target += at * axis.target_step;
    if (axis.is_keys) keys_left = bias.size[3] - at * kChunk;
  }
  uint32_t words[kChunk / 2] = {};
  TE_UNROLL
  for (int key = 0; key < kChunk; ++key) {
    if (key < keys_left) words[key / 2] |= uint32_t{source[key * bias.stride[3]]} << key % 2 * 16;
  }
  *reinterpret_cast<uint4*>(target) = {words[0], words[1], words[2], words[3]};
}

}  // namespace

Tensor copy_bias_to_aligned_rows(const Call& call, const Tensor& bias) {
  Tensor copy = bias;
  Chunks chunks;
  chunks.count = ceil_div(bias.size[3], kChunk);
  chunks.axes[3] = {chunks.count, kChunk * bias.stride[3], kChunk, true};
  copy.stride[3] = 1;
  for (int axis = 2; axis >= 0; --axis) {
    const uint32_t count = bias.stride[axis] ? bias.size[axis] : 1;  // a broadcast stays one
    copy.stride[axis] = bias.stride[axis] ? int64_t{kChunk} * chunks.count : 0;
    chunks.axes[axis] = {count, bias.stride[axis], copy.stride[axis], false};
    chunks.count *= count;
  }
  const auto stride_of = [](const Chunks::Axis& axis) {
    return axis.source_step / (axis.is_keys ? kChunk : 1);
  };
  std::sort(chunks.axes, chunks.axes + 4,
            [&](const auto& one, const auto& other) { return stride_of(one) < stride_of(other); });
  copy.data = call.allocate<uint4>(chunks.count);
  call.launch(reinterpret_cast<const void*>(copy_bias_kernel),
              ceil_div<int64_t>(chunks.count, kThreads), kThreads, 0, bias, copy.data, chunks);
  return copy;
}

}  // namespace te_attn::flash
