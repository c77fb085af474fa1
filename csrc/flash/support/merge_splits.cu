// Joins the parts of a forward whose keys were split among blocks.
#include "flash/support/support.h"
#include "flash/tile/part.cuh"

namespace te_attn::flash {
namespace {

constexpr int kWarps = 8, kBlockColumns = 128;
constexpr int kFewParts = 2, kManyParts = 8;  // for a warp, whose loads are in flight together

// Adds up this warp's share of a row's splits.
template <int kPartsPerWarp>
TE_DEVICE Part add_splits(const Params& params, int64_t origin, int column, int share, int shares) {
  const int splits = params.schedule.splits;
  Part total = Part::empty();
  for (int first = share * kPartsPerWarp; first < splits; first += shares * kPartsPerWarp) {
    total.add<kPartsPerWarp>(splits - first, params.constants.log2_unit,
                             [&](int i) { return Part::load(params, origin + first + i, column); });
  }
  return total;
}

// A block takes some of one query's heads, and `shares` warps divide the splits of kBlockColumns of
// a head. The block goes on to later queries if their sequence has more than `rows`.
template <typename Element, int kPartsPerWarp>
__global__ void __launch_bounds__(32 * kWarps)
    merge_kernel(const __grid_constant__ Params params, unsigned rows, unsigned shares,
                 unsigned blocks_per_query) {
  __shared__ Part totals[kWarps][32];
  const unsigned warp = threadIdx.x / 32, share = warp % shares;
  const unsigned piece = (blockIdx.x % blocks_per_query * kWarps + warp) / shares;
  const unsigned pieces_in_head = ceil_div(params.problem.head_v, kBlockColumns);
  const int head = piece / pieces_in_head;
  const int column = piece % pieces_in_head * kBlockColumns + 4 * lane_index();
  const bool exists = head < params.problem.heads && column < params.problem.head_v;
  const unsigned query = blockIdx.x / blocks_per_query;
  wait_for_previous_kernel();
  const Side queries = queries_of(params, query / rows);

  for (int row = query % rows; row < queries.real.end; row += rows) {
    const int64_t origin = first_part(params, queries, row, head);
    Part total =
        exists ? add_splits<kPartsPerWarp>(params, origin, column, share, shares) : Part::empty();
    if (kPartsPerWarp == kManyParts && shares > 1) {
      totals[warp][lane_index()] = total;
      __syncthreads();
      if (share == 0) {
        total.add<kWarps - 1>(shares - 1, params.constants.log2_unit,
                              [&](int i) { return totals[warp + 1 + i][lane_index()]; });
      }
      __syncthreads();
    }
    if (exists && share == 0) total.finish<Element>(params, queries, row, head, column);
  }
}

template <int kPartsPerWarp>
const void* merge_kernel_for(DType dtype) {
  return for_dtype(dtype, merge_kernel<__half, kPartsPerWarp>,
                   merge_kernel<__nv_bfloat16, kPartsPerWarp>, merge_kernel<float, kPartsPerWarp>);
}

}  // namespace

void merge_splits(const Call& call, const Params& params) {
  const Problem& problem = params.problem;
  const void* kernel = params.schedule.splits <= 2 * kFewParts
                           ? merge_kernel_for<kFewParts>(problem.dtype)
                           : merge_kernel_for<kManyParts>(problem.dtype);
  unsigned shares = 1;
  while (shares < kWarps && shares * kManyParts < params.schedule.splits) shares *= 2;
  const int warps_per_query = problem.heads * ceil_div(problem.head_v, kBlockColumns) * shares;
  const unsigned blocks_per_query = ceil_div(warps_per_query, kWarps);
  const unsigned rows = problem.q.packed ? ceil_div(problem.q.rows, problem.batch) : problem.q.rows;
  call.launch(kernel, int64_t{problem.batch} * rows * blocks_per_query, 32 * kWarps, 0, params,
              rows, shares, blocks_per_query);
}

}  // namespace te_attn::flash
