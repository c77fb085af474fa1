// Joins the parts of a forward whose keys were split among blocks.
#include "flash/support/support.h"
#include "flash/tile/finished_row.cuh"
#include "flash/tile/fragment.cuh"

namespace te_attn::flash {
namespace {

constexpr int kMaxWarps = 16, kBlockColumns = 128;
constexpr int kPartsPerWarp = 8;  // whose loads are in flight together

// Four columns of an unnormalised output.
struct Part {
  float4 out;
  float max, sum;

  TE_DEVICE static Part empty() { return {{}, -kInfinity, 0}; }

  TE_DEVICE void add(const Part& other) {
    const float top = fmaxf(max, other.max);
    const float mine = max == top ? 1 : __expf(max - top);
    const float theirs = other.max == top ? 1 : __expf(other.max - top);
    const auto mix = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
    *this = {{mix(out.x, other.out.x), mix(out.y, other.out.y), mix(out.z, other.out.z),
              mix(out.w, other.out.w)},
             top,
             mix(sum, other.sum)};
  }
};

// Adds up this warp's share of a row's splits.
TE_DEVICE Part add_splits(const Params& params, int64_t origin, int column) {
  const int splits = params.schedule.splits, width = params.problem.head_v;
  Part total = Part::empty();
  for (int first = threadIdx.x / 32 * kPartsPerWarp; first < splits;
       first += blockDim.x / 32 * kPartsPerWarp) {
    Part parts[kPartsPerWarp];
    TE_UNROLL
    for (int i = 0; i < kPartsPerWarp; ++i) {
      const int64_t at = origin + first + i;
      parts[i] = first + i < splits && column < width
                     ? Part{*reinterpret_cast<float4*>(params.parts.out + at * width + column),
                            params.parts.max[at], params.parts.sum[at]}
                     : Part::empty();
    }
    TE_UNROLL
    for (const Part& part : parts) total.add(part);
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
  const float4& out = total.out;
  const uint2 words{pack_pair<Element>(out.x * scale, out.y * scale),
                    pack_pair<Element>(out.z * scale, out.w * scale)};
  *reinterpret_cast<uint2*>(queries.row_of<Element>(params.outputs.out, row, head) + column) =
      real && scale != 0 ? words : uint2{};
}

// A block takes some columns of one head of one sequence, and its warps share the splits.
template <typename Element>
__global__ void __launch_bounds__(32 * kMaxWarps)
    merge_kernel(const __grid_constant__ Params params) {
  __shared__ Part shares[kMaxWarps][32];
  const unsigned slabs = ceil_div(params.problem.head_v, kBlockColumns);
  const int column = blockIdx.x % slabs * kBlockColumns + 4 * lane_index();
  const int head = blockIdx.x / slabs % params.problem.heads;
  const int batch = blockIdx.x / slabs / params.problem.heads;
  wait_for_previous_kernel();
  const Side queries = queries_of(params, batch);

  for (int row = 0; row < queries.real.end; ++row) {
    Part total = add_splits(params, first_part(params, queries, row, head), column);
    shares[threadIdx.x / 32][lane_index()] = total;
    __syncthreads();
    if (threadIdx.x < 32 && column < params.problem.head_v) {
      for (int warp = 1; warp < blockDim.x / 32; ++warp) total.add(shares[warp][lane_index()]);
      finish<Element>(params, queries, row, head, column, total);
    }
    __syncthreads();
  }
}

}  // namespace

void merge_splits(const Call& call, const Params& params) {
  const Problem& problem = params.problem;
  const auto kernel =
      problem.dtype == DType::kFloat16 ? merge_kernel<__half> : merge_kernel<__nv_bfloat16>;
  const int warps = smaller(ceil_div(params.schedule.splits, kPartsPerWarp), kMaxWarps);
  call.launch(reinterpret_cast<const void*>(kernel),
              int64_t{problem.batch} * problem.heads * ceil_div(problem.head_v, kBlockColumns),
              32 * warps, 0, params);
}

}  // namespace te_attn::flash
