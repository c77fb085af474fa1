// The softmax step on the GPU: one warp per row.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/cuda_check.h"
#include "unfused/softmax.h"

namespace te_attn::unfused {
namespace {

constexpr int kWarpsPerBlock = 4;

struct Warp {
  using Half = __half;
  using BFloat = __nv_bfloat16;

  static constexpr int kCount = 32;
  static constexpr unsigned kEveryLane = ~0u;
  TE_DEVICE int index() const { return threadIdx.x; }
  TE_DEVICE void synchronize() const { __syncwarp(); }

  template <typename T>
  TE_DEVICE T max(T value) const {
    for (int apart = kCount / 2; apart > 0; apart /= 2) {
      value = larger(value, __shfl_xor_sync(kEveryLane, value, apart));
    }
    return value;
  }
  template <typename T>
  TE_DEVICE T sum(T value) const {
    for (int apart = kCount / 2; apart > 0; apart /= 2) {
      value += __shfl_xor_sync(kEveryLane, value, apart);
    }
    return value;
  }
  template <typename T>
  static TE_DEVICE T fma(T a, T b, T c) {
    return ::fma(a, b, c);
  }
};

TE_DEVICE int64_t warp_index() { return int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.y; }

__global__ void measure_kernel(const Problem problem, const Inputs inputs, Sequence* sequences) {
  if (warp_index() >= problem.batch) return;
  measure_sequence(problem, inputs, static_cast<int>(warp_index()), sequences, Warp{});
}

template <typename Real, typename Operand>
__global__ void forward_kernel(const Step step) {
  if (warp_index() < step.row_count()) forward_row<Real, Operand>(step, warp_index(), Warp{});
}

template <typename Real, typename Operand>
__global__ void backward_kernel(const Step step) {
  if (warp_index() < step.row_count()) backward_row<Real, Operand>(step, warp_index(), Warp{});
}

template <typename... Arguments>
void launch(void (*kernel)(Arguments...), int64_t warps, uintptr_t stream, Arguments... arguments) {
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(warps, kWarpsPerBlock));
  const dim3 threads(Warp::kCount, kWarpsPerBlock);
  kernel<<<blocks, threads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(arguments...);
  check_cuda(cudaGetLastError(), "launch the unfused softmax");
}

template <typename Real, typename Operand>
void run_as(const Step& step, uintptr_t stream) {
  launch(step.is_backward ? backward_kernel<Real, Operand> : forward_kernel<Real, Operand>,
         step.row_count(), stream, step);
}

void run(const Step& step, uintptr_t stream) {
  switch (step.operand_dtype) {
    case DType::kFloat16:
      return run_as<float, __half>(step, stream);
    case DType::kBFloat16:
      return run_as<float, __nv_bfloat16>(step, stream);
    case DType::kFloat32:
      return run_as<float, float>(step, stream);
    case DType::kFloat64:
      return run_as<double, double>(step, stream);
  }
}

void measure(const Problem& problem, const Inputs& inputs, Sequence* sequences, uintptr_t stream) {
  launch(measure_kernel, problem.batch, stream, problem, inputs, sequences);
}

const bool registered = (cuda_launchers = {measure, run}, true);

}  // namespace
}  // namespace te_attn::unfused
