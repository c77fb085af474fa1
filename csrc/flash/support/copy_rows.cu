// Copies between the caller's matrices and the aligned, padded ones that the kernels need.
#include "flash/support/support.h"
#include "flash/tile/ptx.cuh"

namespace te_attn::flash {
namespace {

constexpr int kThreads = 256, kChunkBytes = 16;

// A thread copies one chunk of a row.
template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    copy_rows_kernel(const __grid_constant__ Tensor source, const __grid_constant__ Tensor target) {
  constexpr int kChunk = kChunkBytes / sizeof(Bits);
  wait_for_previous_kernel();
  const uint64_t chunk = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const unsigned chunks_in_head = ceil_div(target.size[3], kChunk);
  const uint64_t chunks_in_row = uint64_t{chunks_in_head} * target.size[2];
  const uint64_t all_rows = chunk / chunks_in_row;
  const unsigned in_row = chunk % chunks_in_row;
  const int entry = all_rows / target.size[1], row = all_rows % target.size[1];
  const int head = in_row / chunks_in_head, first = in_row % chunks_in_head * kChunk;
  if (entry >= target.size[0]) return;

  const Bits* from = source.at<Bits>(entry, row, head, first);
  Bits* to = target.at<Bits>(entry, row, head, first);
  alignas(16) Bits values[kChunk];
  TE_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    values[i] = first + i < source.size[3] ? from[i * source.stride[3]] : 0;
  }
  const int count = target.size[3] - first;
  if (count >= kChunk && target.stride[3] == 1 && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(values);
    return;
  }
  TE_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) to[i * target.stride[3]] = values[i];
  }
}

}  // namespace

void copy_rows(const Call& call, const Tensor& source, const Tensor& target, DType dtype) {
  const int* size = target.size;
  const int64_t chunks =
      int64_t{size[0]} * size[1] * size[2] * ceil_div(size[3] * element_bytes(dtype), kChunkBytes);
  const auto kernel =
      dtype == DType::kFloat32 ? copy_rows_kernel<uint32_t> : copy_rows_kernel<uint16_t>;
  call.launch(reinterpret_cast<const void*>(kernel), ceil_div<int64_t>(chunks, kThreads), kThreads,
              0, source, target);
}

}  // namespace te_attn::flash
