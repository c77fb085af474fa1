// Fills the one-pass backward's QueryScratch, and turns its sums into dq afterwards.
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
__global__ void __launch_bounds__(kThreads) fill_kernel(const __grid_constant__ Params params) {
  QueryTile tile;
  if (!find_tile(params, tile)) return;
  RowStatistics{}.compute<Element, 128>(params, tile.queries, tile.head,
                                        tile.row + threadIdx.x / 32 * 16 + lane_row(),
                                        tile.index - tile.row);
  auto* sums = reinterpret_cast<float4*>(dq_sums_at(params, tile.index, 0));
  for (int i = threadIdx.x; i < kRows * params.queries.dq_width / 4; i += kThreads) sums[i] = {};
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
