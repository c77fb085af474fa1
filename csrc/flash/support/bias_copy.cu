// Copies a bias into rows that TMA can read.
#include <algorithm>

#include "flash/support/support.h"
#include "flash/tile/ptx.cuh"

namespace te_attn::flash {
namespace {

constexpr int kThreads = 256;

// Elements in 16 bytes.
template <typename Bits>
constexpr int kChunk = 16 / sizeof(Bits);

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

template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    copy_bias_kernel(const __grid_constant__ Tensor bias, Bits* target,
                     const __grid_constant__ Chunks chunks) {
  wait_for_previous_kernel();
  uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= chunks.count) return;
  const Bits* source = static_cast<const Bits*>(bias.data);
  int keys_left = 0;
  TE_UNROLL
  for (const Chunks::Axis& axis : chunks.axes) {
    const uint32_t at = index % axis.count;
    index /= axis.count;
    source += at * axis.source_step, target += at * axis.target_step;
    if (axis.is_keys) keys_left = bias.size[3] - at * kChunk<Bits>;
  }
  alignas(16) Bits chunk[kChunk<Bits>];
  TE_UNROLL
  for (int key = 0; key < kChunk<Bits>; ++key) {
    chunk[key] = key < keys_left ? source[key * bias.stride[3]] : 0;
  }
  *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(chunk);
}

template <typename Bits>
Tensor copy_as(const Call& call, const Tensor& bias) {
  Tensor copy = bias;
  Chunks chunks;
  chunks.count = ceil_div(bias.size[3], kChunk<Bits>);
  chunks.axes[3] = {chunks.count, kChunk<Bits> * bias.stride[3], kChunk<Bits>, true};
  copy.stride[3] = 1;
  for (int axis = 2; axis >= 0; --axis) {
    const uint32_t count = bias.stride[axis] ? bias.size[axis] : 1;  // a broadcast stays one
    copy.stride[axis] = bias.stride[axis] ? int64_t{kChunk<Bits>} * chunks.count : 0;
    chunks.axes[axis] = {count, bias.stride[axis], copy.stride[axis], false};
    chunks.count *= count;
  }
  const auto stride_of = [](const Chunks::Axis& axis) {
    return axis.source_step / (axis.is_keys ? kChunk<Bits> : 1);
  };
  std::sort(chunks.axes, chunks.axes + 4,
            [&](const auto& one, const auto& other) { return stride_of(one) < stride_of(other); });
  copy.data = call.allocate<uint4>(chunks.count);
  call.launch(reinterpret_cast<const void*>(copy_bias_kernel<Bits>),
              ceil_div<int64_t>(chunks.count, kThreads), kThreads, 0, bias, copy.data, chunks);
  return copy;
}

}  // namespace

Tensor copy_bias_to_aligned_rows(const Call& call, const Tensor& bias, DType dtype) {
  return dtype == DType::kFloat32 ? copy_as<uint32_t>(call, bias) : copy_as<uint16_t>(call, bias);
}

}  // namespace te_attn::flash
