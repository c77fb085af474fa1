// Joins the parts of a forward whose keys were split among blocks.
#include "flash/support/support.h"
#include "flash/tile/finished_row.cuh"
#include "flash/tile/fragment.cuh"

namespace te_attn::flash {
namespace {

constexpr int kWarps = 16, kMaxHead = 256;

struct Totals {
  float max, sum;
};

TE_DEVICE float weight_of(float part_max, float max) {
  return part_max == -kInfinity ? 0 : __expf(part_max - max);
}

TE_DEVICE Totals totals_of(const float* maxes, const float* sums, int splits) {
  float max = -kInfinity, sum = 0;
  for (int i = lane_index(); i < splits; i += 32) max = fmaxf(max, maxes[i]);
  for (int step = 16; step > 0; step /= 2) max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, step));
  for (int i = lane_index(); i < splits; i += 32) sum += sums[i] * weight_of(maxes[i], max);
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return {max, sum};
}

// A block takes one head of one sequence. Its warps share the splits, and its lanes the columns.
template <typename Element>
__global__ void __launch_bounds__(32 * kWarps) merge_kernel(const __grid_constant__ Params params) {
  __shared__ __align__(16) float warp_sums[kWarps][kMaxHead];
  wait_for_previous_kernel();
  const int head = blockIdx.x % params.problem.heads, warp = threadIdx.x / 32;
  const int splits = params.schedule.splits, width = params.problem.head_v;
  const Side queries = queries_of(params, blockIdx.x / params.problem.heads);

  for (int row = 0; row < queries.real.end; ++row) {
    const int64_t first = first_part(params, queries, row, head);
    const float* maxes = params.parts.max + first;
    const Totals totals = totals_of(maxes, params.parts.sum + first, splits);
    for (int column = 4 * lane_index(); column < width; column += 128) {
      float4 sum = {};
#pragma unroll 8
      for (int split = warp; split < splits; split += kWarps) {
        const float weight = weight_of(maxes[split], totals.max);
        const auto part =
            *reinterpret_cast<float4*>(params.parts.out + (first + split) * width + column);
        sum = {fmaf(part.x, weight, sum.x), fmaf(part.y, weight, sum.y),
               fmaf(part.z, weight, sum.z), fmaf(part.w, weight, sum.w)};
      }
      *reinterpret_cast<float4*>(&warp_sums[warp][column]) = sum;
    }
    __syncthreads();

    if (const int column = threadIdx.x; column < width) {
      const bool real = queries.is_real<true>(row);
      const float scale = finish_row(params, queries, row, head, totals.max, totals.sum,
                                     sink_of(params, head), real && column == 0);
      if (!real && column == 0) clear_statistics(params, queries, row, head);
      float sum = 0;
      for (int i = 0; i < kWarps; ++i) sum += warp_sums[i][column];
      queries.row_of<Element>(params.outputs.out, row, head)[column] =
          real && scale != 0 ? sum * scale : 0.f;
    }
    __syncthreads();
  }
}

}  // namespace

void merge_splits(const Call& call, const Params& params) {
  const auto kernel =
      params.problem.dtype == DType::kFloat16 ? merge_kernel<__half> : merge_kernel<__nv_bfloat16>;
  call.launch(reinterpret_cast<const void*>(kernel),
              int64_t{params.problem.batch} * params.problem.heads, 32 * kWarps, 0, params);
}

}  // namespace te_attn::flash
