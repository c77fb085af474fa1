// Fills the backward's QueryScratch, and turns its sums into dq afterwards.
#include "flash/support/support.h"
#include "flash/tile/score_gradient.cuh"

namespace te_attn::flash {
namespace {

constexpr int kRows = QueryScratch::kAlignment, kThreads = 256;

struct QueryTile {
  Side queries;
  int head, row;
  int64_t index;  // of its first row in the scratch
};

TE_DEVICE bool find_tile(const Params& params, QueryTile& tile) {
  wait_for_previous_kernel();
  const Place place = place_of(params, blockIdx.x);
  if (place.batch < 0) return false;
  const Side queries = queries_of(params, place.batch);
  const int row = place.tile * kRows;
  tile = {queries, place.head, row,
          place.head * params.queries.rows +
              QueryScratch::first_row(params.problem, place.batch, queries) + row};
  return true;
}

template <typename Element>
TE_DEVICE float dot(const uint4& left, const uint4& right) {
  const auto pair = [](uint32_t a, uint32_t b) {
    const float2 x = unpack_pair<Element>(a), y = unpack_pair<Element>(b);
    return fmaf(x.x, y.x, x.y * y.y);
  };
  return pair(left.x, right.x) + pair(left.y, right.y) + pair(left.z, right.z) +
         pair(left.w, right.w);
}

// Leaves out . dout of each row. Eight lanes share a row, and have four rows' loads in flight.
template <typename Element>
TE_DEVICE void dot_rows(const Params& params, const QueryTile& tile, float (&dots)[kRows]) {
  constexpr int kStep = kThreads / 8, kCount = kRows / kStep;
  float sums[kCount] = {};
  for (int column = threadIdx.x % 8 * 8; column < params.problem.head_v; column += 64) {
    TE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row =
          smaller<int>(tile.row + threadIdx.x / 8 + i * kStep, tile.queries.real.end - 1);
      const auto chunk_of = [&](const Tensor& tensor) {
        return *reinterpret_cast<uint4*>(tile.queries.row_of<Element>(tensor, row, tile.head) +
                                         column);
      };
      sums[i] += dot<Element>(chunk_of(params.outputs.out), chunk_of(params.dout));
    }
  }
  TE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float sum = quad_sum(sums[i] + __shfl_xor_sync(kAllLanes, sums[i], 4));
    if (threadIdx.x % 8 == 0) dots[threadIdx.x / 8 + i * kStep] = sum;
  }
}

TE_DEVICE void fill_row(const Params& params, const QueryTile& tile, int offset, float dot) {
  const int row = tile.row + offset;
  const auto at = [&](const Tensor& tensor) {
    return tile.queries.statistic_of(tensor, row, tile.head);
  };
  float shift = kInfinity, delta = 0, base = 0;
  const float lse = tile.queries.is_real<true>(row) ? *at(params.outputs.lse) : -kInfinity;
  if (lse != -kInfinity) {
    const float residual = params.outputs.lse_residual ? *at(params.outputs.lse_residual) : 0;
    base = params.queries.base ? lse : 0;
    shift = (lse - base + residual) * kLog2E;
    delta = dot - (params.dlse ? *at(params.dlse) : 0);
    if (params.gradients.dsink) {
      const float sink = *params.inputs.sink.at<float>(tile.head);
      *at(params.gradients.dsink) = -__expf(sink - lse - residual) * delta;
    }
  }
  params.queries.shift[tile.index + offset] = shift;
  params.queries.delta[tile.index + offset] = delta * params.constants.keep_rate;
  if (params.queries.base) params.queries.base[tile.index + offset] = base;
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) fill_kernel(const __grid_constant__ Params params) {
  __shared__ float dots[kRows];
  QueryTile tile;
  if (!find_tile(params, tile)) return;
  dot_rows<Element>(params, tile, dots);
  if (params.queries.dq_sums) {
    auto* sums = reinterpret_cast<float4*>(dq_sums_at(params, tile.index, 0));
    for (int i = threadIdx.x; i < kRows * params.queries.dq_width / 4; i += kThreads) sums[i] = {};
  }
  __syncthreads();
  if (threadIdx.x < kRows) fill_row(params, tile, threadIdx.x, dots[threadIdx.x]);
}

template <typename Element>
__global__ void __launch_bounds__(kThreads)
    finish_dq_kernel(const __grid_constant__ Params params) {
  QueryTile tile;
  if (!find_tile(params, tile)) return;
  const int strip = threadIdx.x / 32 * 16, first_row = tile.row + strip + lane_row();
  const auto scale_of = [&](int row) {
    return tile.queries.is_real<true>(row) ? params.constants.gradient_scale : 0;
  };
  const float scales[2] = {scale_of(first_row), scale_of(first_row + 8)};
  for (int column = 0; column < params.problem.head_qk; column += 64) {
    const auto* sums =
        reinterpret_cast<const float4*>(dq_sums_at(params, tile.index + strip, column));
    Fragment<64> dq;
    TE_UNROLL
    for (int i = 0; i < 8; ++i)
      reinterpret_cast<float4*>(dq.value)[i] = sums[32 * i + lane_index()];
    const Operand<64> result = to_result<Element>(dq, scales);
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half;
      store_row(result, half,
                tile.queries.row_of<Element>(params.gradients.dq, row, tile.head) + column,
                row < tile.queries.real.end ? params.problem.head_qk - column : 0);
    }
  }
}

using TileKernel = void (*)(Params);

void launch(const Call& call, const Params& params, TileKernel half, TileKernel bfloat) {
  const TileKernel kernel = params.problem.dtype == DType::kFloat16 ? half : bfloat;
  call.launch(reinterpret_cast<const void*>(kernel), params.schedule.max_works, kThreads, 0,
              params);
}

}  // namespace

void fill_query_scratch(const Call& call, const Params& params) {
  launch(call, params, fill_kernel<__half>, fill_kernel<__nv_bfloat16>);
}

void finish_dq(const Call& call, const Params& params) {
  launch(call, params, finish_dq_kernel<__half>, finish_dq_kernel<__nv_bfloat16>);
}

}  // namespace te_attn::flash
