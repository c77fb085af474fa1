// Joins the parts of a forward whose keys were split among blocks.
#include "flash/support/support.h"
#include "flash/tile/finished_row.cuh"
#include "flash/tile/fragment.cuh"

namespace te_attn::flash {
namespace {

constexpr int kWarps = 8, kBlockColumns = 128;
constexpr int kPartsPerWarp = 8;  // whose loads are in flight together

// Four columns of an unnormalised output.
struct Part {
  float4 out;
  float max, sum;

  TE_DEVICE static Part empty() { return {{}, -kInfinity, 0}; }

  TE_DEVICE void add(const Part& other, float log2_unit) {
    if (other.sum == 0) return;  // it saw no key, and its output may hold anything
    const float top = fmaxf(max, other.max);
    const float mine = max == top ? 1 : fast_exp2((max - top) * log2_unit);
    const float theirs = other.max == top ? 1 : fast_exp2((other.max - top) * log2_unit);
    const auto mix = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
    *this = {{mix(out.x, other.out.x), mix(out.y, other.out.y), mix(out.z, other.out.z),
              mix(out.w, other.out.w)},
             top,
             mix(sum, other.sum)};
  }
};

// Adds up this warp's share of a row's splits.
TE_DEVICE Part add_splits(const Params& params, int64_t origin, int column, int share, int shares) {
  const int splits = params.schedule.splits, width = params.problem.head_v;
  Part total = Part::empty();
  for (int first = share * kPartsPerWarp; first < splits; first += shares * kPartsPerWarp) {
    Part parts[kPartsPerWarp];
    TE_UNROLL
    for (int i = 0; i < kPartsPerWarp; ++i) {
      const int64_t at = origin + first + i;
      parts[i] = first + i < splits
                     ? Part{*reinterpret_cast<float4*>(params.parts.out + at * width + column),
                            params.parts.max[at], params.parts.sum[at]}
                     : Part::empty();
    }
    TE_UNROLL
    for (const Part& part : parts) total.add(part, params.constants.log2_unit);
  }
  return total;
}

template <typename Element>
TE_DEVICE void finish(const Params& params, const Side& queries, int row, int head, int column,
                      const Part& total) {
  const bool real = queries.is_real<true>(row);
  const float scale = finish_row(params, queries, row, head, total.max, total.sum,
                                 sink_of(params, head), real && column == 0);
  if (!real && column == 0) clear_statistics(params, queries, row, head);
  const float4& sums = total.out;
  const float4 out = real && scale != 0
                         ? float4{sums.x * scale, sums.y * scale, sums.z * scale, sums.w * scale}
                         : float4{};
  Element* target = queries.row_of<Element>(params.outputs.out, row, head) + column;
  if constexpr (kIsFloat32<Element>) {
    *reinterpret_cast<float4*>(target) = out;
  } else {
    *reinterpret_cast<uint2*>(target) = {pack_pair<Element>(out.x, out.y),
                                         pack_pair<Element>(out.z, out.w)};
  }
}

// A block takes some of one query's heads, and `shares` warps divide the splits of kBlockColumns of
// a head. The block goes on to later queries if their sequence has more than `rows`.
template <typename Element>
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
    Part total = exists ? add_splits(params, origin, column, share, shares) : Part::empty();
    totals[warp][lane_index()] = total;
    __syncthreads();
    if (exists && share == 0) {
      for (int other = 1; other < shares; ++other) {
        total.add(totals[warp + other][lane_index()], params.constants.log2_unit);
      }
      finish<Element>(params, queries, row, head, column, total);
    }
    __syncthreads();
  }
}

}  // namespace

void merge_splits(const Call& call, const Params& params) {
  const Problem& problem = params.problem;
  const void* kernel = for_dtype(problem.dtype, merge_kernel<__half>, merge_kernel<__nv_bfloat16>,
                                 merge_kernel<float>);
  unsigned shares = 1;
  while (shares < kWarps && shares * kPartsPerWarp < params.schedule.splits) shares *= 2;
  const int warps_per_query = problem.heads * ceil_div(problem.head_v, kBlockColumns) * shares;
  const unsigned blocks_per_query = ceil_div(warps_per_query, kWarps);
  const unsigned rows = problem.q.packed ? ceil_div(problem.q.rows, problem.batch) : problem.q.rows;
  call.launch(kernel, int64_t{problem.batch} * rows * blocks_per_query, 32 * kWarps, 0, params,
              rows, shares, blocks_per_query);
}

}  // namespace te_attn::flash
