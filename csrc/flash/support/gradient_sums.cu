// What comes before and after the backward kernels that leave gradients in float32.
#include "flash/support/support.h"
#include "flash/tile/rounding.cuh"
#include "flash/tile/row_statistics.cuh"

namespace te_attn::flash {
namespace {

constexpr int kStripRows = GradientSums::kStripRows;
constexpr int kWarps = kPreparedQueries / kStripRows, kThreads = 32 * kWarps;
// Left to itself, ptxas saves registers by waiting for a few loads before it starts the next.
template <typename Element>
constexpr int kResidentBlocks = kIsFloat32<Element> ? 2 : 3;

template <typename Element, bool kPrecise = false>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Element>)
    prepare_one_pass_kernel(const __grid_constant__ Params params, uint4* zeros, int64_t count) {
  wait_for_previous_kernel();
  const int64_t share = round_up<int64_t>(ceil_div<int64_t>(count, gridDim.x), kThreads);
  const int64_t begin = blockIdx.x * share, end = smaller(begin + share, count);
  for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) zeros[i] = {};

  const Place place = place_of(params, blockIdx.x);
  if (place.batch < 0) return;
  const int row = place.tile * kPreparedQueries + threadIdx.x / 32 * kStripRows + lane_row();
  RowStatistics{}.compute<Element, 64, kPrecise>(params, queries_of(params, place.batch),
                                                 place.batch, place.head, row);
}

// The sequence whose scratch holds a row.
TE_DEVICE int sequence_at(const Params& params, bool keys, const ScratchRows& scratch,
                          int64_t row) {
  const Extent& extent = keys ? params.problem.kv : params.problem.q;
  if (!extent.packed) return row / scratch.aligned(extent.rows);
  int low = 0;
  for (int high = params.problem.batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    const int start = side_of(params, middle, keys).start;
    (scratch.first_of(extent, middle, start) <= row ? low : high) = middle;
  }
  return low;
}

// A warp rounds kColumns columns of one strip of one head.
struct Rounding {
  static constexpr int kColumns = 64;

  GradientSums sums;
  Tensor gradient;
  float scale;
  bool keys;

  TE_HOST_DEVICE int pieces() const { return ceil_div(sums.width, kColumns); }
  TE_HOST_DEVICE int64_t warps() const {
    return sums.rows.count / kStripRows * gradient.size[2] * pieces();
  }

  template <typename Element>
  TE_DEVICE void run(const Params& params, unsigned warp) const {
    const int column = warp % pieces() * kColumns, head = warp / pieces() % gradient.size[2];
    const int64_t strip = int64_t{warp / pieces() / gradient.size[2]} * kStripRows;
    if (!keys && params.dq_progress.is_rounded[sums.strip_number(head, strip)]) return;
    const int batch = sequence_at(params, keys, sums.rows, strip);
    const Side side = side_of(params, batch, keys);
    const int64_t first =
        strip - sums.rows.first_of(keys ? params.problem.kv : params.problem.q, batch, side.start);
    if (first < 0 || first >= side.real.end) return;

    const StripOfSums<Element, kColumns> piece{
        params, sums, side, batch, head, static_cast<int>(first), strip};
    if constexpr (!kIsFloat32<Element>) {
      if (params.dq_remainders && !keys) {
        return piece.template store<true>(piece.recentred(column), scale, gradient, column);
      }
    }
    piece.template store<true>(piece.add_parts(column), scale, gradient, column);
  }
};

struct Roundings {
  Rounding each[3];
};

// It starts from the last sums, which are the likeliest to be in the L2 cache still.
template <typename Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Element>)
    finish_sums_kernel(const __grid_constant__ Params params,
                       const __grid_constant__ Roundings roundings) {
  wait_for_previous_kernel();
  int64_t warp = int64_t{gridDim.x - 1 - blockIdx.x} * kWarps + threadIdx.x / 32;
  for (const Rounding& rounding : roundings.each) {
    if (warp < rounding.warps()) return rounding.run<Element>(params, warp);
    warp -= rounding.warps();
  }
}

}  // namespace

void prepare_one_pass(const Call& call, const Params& params, void* first_cleared) {
  constexpr int kClearedByBlock = 2048;  // at the most, in words of 16 bytes
  call.counters = {call.allocate<int>(Counters::kCount), Counters::kCount};
  auto* zeros = static_cast<uint4*>(first_cleared);
  const int64_t count = call.allocate<uint4>(0) - zeros;
  const auto choose = [&](auto... kernels) {
    return for_dtype(params.problem.dtype, kernels..., prepare_one_pass_kernel<float>);
  };
  call.launch_after_previous(
      params.dq_remainders
          ? choose(prepare_one_pass_kernel<__half, true>,
                   prepare_one_pass_kernel<__nv_bfloat16, true>)
          : choose(prepare_one_pass_kernel<__half>, prepare_one_pass_kernel<__nv_bfloat16>),
      larger<int64_t>(params.schedule.max_works, ceil_div<int64_t>(count, kClearedByBlock)),
      kThreads, params, zeros, count);
}

void finish_sums(const Call& call, const Params& params) {
  const ScoreConstants& constants = params.constants;
  const Roundings roundings{{{params.dq_sums, params.gradients.dq, constants.gradient_scale, false},
                             {params.dk_sums, params.gradients.dk, constants.gradient_scale, true},
                             {params.dv_sums, params.gradients.dv, constants.keep_scale, true}}};
  int64_t warps = 0;
  for (const Rounding& rounding : roundings.each) warps += rounding.warps();
  if (warps == 0) return;
  call.launch(for_dtype(params.problem.dtype, finish_sums_kernel<__half>,
                        finish_sums_kernel<__nv_bfloat16>, finish_sums_kernel<float>),
              ceil_div<int64_t>(warps, kWarps), kThreads, 0, params, roundings);
}

}  // namespace te_attn::flash
