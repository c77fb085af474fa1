// Adds up the parts of a bias's or a sink's gradient, in a fixed order.
#include "flash/support/support.h"
#include "flash/tile/fragment.cuh"

namespace te_attn::flash {
namespace {

constexpr int kThreads = 512, kTermsPerThread = 8;

// A block makes `width` totals, and its threads share each one's terms.
template <typename Value>
__global__ void __launch_bounds__(kThreads)
    sum_parts_kernel(const __grid_constant__ Tensor parts, void* totals, int width) {
  __shared__ float shares[kThreads];
  wait_for_previous_kernel();
  const int64_t index = int64_t{blockIdx.x} * width + threadIdx.x % width;
  const int64_t outer = index / parts.size[3], inner = index % parts.size[3];
  const bool exists = outer < parts.size[2];
  const unsigned terms = exists ? 1u * parts.size[0] * parts.size[1] : 0;

  float sum = 0;
  _Pragma("unroll 8") for (unsigned term = threadIdx.x / width; term < terms;
                           term += kThreads / width) {
    sum += *parts.at<float>(term / parts.size[1], term % parts.size[1], outer, inner);
  }
  for (int distance = kThreads / 2; distance >= width; distance /= 2) {
    if (threadIdx.x >= distance && threadIdx.x < 2 * distance) shares[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < distance) sum += shares[threadIdx.x + distance];
  }
  if (exists && threadIdx.x < width) static_cast<Value*>(totals)[index] = sum;
}

}  // namespace

void sum_parts(const Call& call, const Tensor& parts, void* totals, DType dtype) {
  const int64_t terms = int64_t{parts.size[0]} * parts.size[1];
  const int64_t count = int64_t{parts.size[2]} * parts.size[3];
  // Neighbouring totals' terms lie side by side, so whole sectors are read if a block has 8.
  const int narrowest = parts.size[3] >= 8 ? 8 : 1;
  int width = kThreads;
  while (width > narrowest && terms * width > kTermsPerThread * kThreads) width /= 2;
  const void* kernel = for_dtype(dtype, sum_parts_kernel<__half>, sum_parts_kernel<__nv_bfloat16>,
                                 sum_parts_kernel<float>);
  call.launch(kernel, ceil_div<int64_t>(count, width), kThreads, 0, parts, totals, width);
}

}  // namespace te_attn::flash
