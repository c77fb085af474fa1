// What comes before and after the backward kernels that leave gradients in float32.
#include "flash/support/support.h"
#include "flash/tile/row_statistics.cuh"

namespace te_attn::flash {
namespace {

constexpr int kStripRows = GradientSums::kStripRows;
constexpr int kWarps = kPreparedQueries / kStripRows, kThreads = 32 * kWarps;

template <typename Element, bool kPrecise = false>
__global__ void __launch_bounds__(kThreads)
    prepare_one_pass_kernel(const __grid_constant__ Params params, int* counters) {
  wait_for_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x < Counters::kCount) counters[threadIdx.x] = 0;
  const Place place = place_of(params, blockIdx.x);
  if (place.batch < 0) return;
  const int row = place.tile * kPreparedQueries + threadIdx.x / 32 * kStripRows + lane_row();
  RowStatistics{}.compute<Element, 128, kPrecise>(params, queries_of(params, place.batch),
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

template <int kColumns>
TE_DEVICE Fragment<kColumns> add_parts(const GradientSums& sums, int head, int64_t row,
                                       int column) {
  Fragment<kColumns> total = {};
  for (int part = 0; part < sums.parts; ++part) {
    const auto* values =
        reinterpret_cast<const float4*>(sums.strip_at(head * sums.parts + part, row, column));
    TE_UNROLL
    for (int i = 0; i < kColumns / 8; ++i) {
      const float4 value = column + 8 * i < sums.width ? values[32 * i + lane_index()] : float4{};
      float* into = total.value + 4 * i;
      into[0] += value.x, into[1] += value.y, into[2] += value.z, into[3] += value.w;
    }
  }
  return total;
}

template <typename Element, int kColumns>
TE_DEVICE void recentre(const Params& params, const Side& queries, int batch, int head, int row,
                        int column, Fragment<kColumns>& dq) {
  const Side keys = side_of(params, batch, true);
  const Sequence sequence{queries, keys};
  const Band band = sequence.keys_of_queries(params.problem);
  const int diagonal = sequence.diagonal(params.problem);
  const float* remainders = dq_remainder_of(params, queries, batch, head, row);
  Centres<Element, kColumns> centres;
  centres.load(params, keys, params.group.quotient(head),
               {nearest_key(band, diagonal, row), nearest_key(band, diagonal, row + 8)}, column);
  centres.subtract_from(dq, {remainders[0], remainders[8]});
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
    const int batch = sequence_at(params, keys, sums.rows, strip);
    const Side side = side_of(params, batch, keys);
    const int64_t first =
        strip - sums.rows.first_of(keys ? params.problem.kv : params.problem.q, batch, side.start);
    if (first < 0 || first >= side.real.end) return;

    const int row = first + lane_row();
    const auto scale_of = [&](int row) { return side.is_real<true>(row) ? scale : 0; };
    Fragment<kColumns> total = add_parts<kColumns>(sums, head, strip, column);
    if constexpr (!kIsFloat32<Element>) {
      if (params.dq_remainders && !keys)
        recentre<Element>(params, side, batch, head, row, column, total);
    }
    const auto result = to_result<Element>(total, {scale_of(row), scale_of(row + 8)});
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_row(result, half, side.row_of<Element>(gradient, row + 8 * half, head) + column,
                row + 8 * half < side.real.end ? gradient.size[3] - column : 0);
    }
  }
};

struct Roundings {
  Rounding each[3];
};

// It starts from the last sums, which are the likeliest to be in the L2 cache still.
template <typename Element>
__global__ void __launch_bounds__(kThreads)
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

void prepare_one_pass(const Call& call, const Params& params) {
  call.counters = {call.allocate<int>(Counters::kCount), Counters::kCount};
  const auto choose = [&](auto... kernels) {
    return for_dtype(params.problem.dtype, kernels..., prepare_one_pass_kernel<float>);
  };
  call.launch(params.dq_remainders
                  ? choose(prepare_one_pass_kernel<__half, true>,
                           prepare_one_pass_kernel<__nv_bfloat16, true>)
                  : choose(prepare_one_pass_kernel<__half>, prepare_one_pass_kernel<__nv_bfloat16>),
              params.schedule.max_works, kThreads, 0, params, call.counters.values);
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
