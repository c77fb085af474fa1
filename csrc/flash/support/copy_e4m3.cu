// Copies an e4m3 matrix with any strides into contiguous scratch, as it is or widened.
#include "flash/support/eight_bits.h"
#include "flash/tile/e4m3.cuh"

namespace te_attn::flash {
namespace {

constexpr int kThreads = 256, kChunk = 8;

// A thread copies eight values. With no Element, they stay e4m3.
template <typename Element>
__global__ void __launch_bounds__(kThreads)
    copy_e4m3_kernel(const __grid_constant__ Tensor source, void* target) {
  wait_for_previous_kernel();
  const int* size = source.size;
  const uint64_t chunk = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t head = chunk / (size[3] / kChunk), row = head / size[2];
  if (row / size[1] >= size[0]) return;
  const uint8_t* from = source.at<uint8_t>(row / size[1], row % size[1], head % size[2],
                                           chunk % (size[3] / kChunk) * kChunk);
  uint32_t words[2] = {};
  TE_UNROLL
  for (int i = 0; i < kChunk; ++i)
    words[i / 4] |= uint32_t{from[i * source.stride[3]]} << i % 4 * 8;
  if constexpr (std::is_void_v<Element>) {
    static_cast<uint2*>(target)[chunk] = {words[0], words[1]};
  } else {
    static_cast<uint4*>(target)[chunk] = widen_chunk<Element>(words[0], words[1]);
  }
}

template <typename Element>
Tensor copy_as(const Call& call, const Tensor& matrix) {
  Tensor copy = matrix;
  const int64_t count = make_contiguous(copy);
  copy.data = call.allocate<uint8_t>(std::is_void_v<Element> ? count : 2 * count);
  call.launch(reinterpret_cast<const void*>(copy_e4m3_kernel<Element>),
              ceil_div<int64_t>(count / kChunk, kThreads), kThreads, 0, matrix, copy.data);
  return copy;
}

}  // namespace

Tensor copy_e4m3(const Call& call, const Tensor& matrix) { return copy_as<void>(call, matrix); }

Tensor widen_e4m3(const Call& call, const Tensor& matrix, DType dtype) {
  return (dtype == DType::kFloat16 ? copy_as<__half> : copy_as<__nv_bfloat16>)(call, matrix);
}

}  // namespace te_attn::flash
