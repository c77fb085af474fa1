// Works out the backward's statistics from the forward's results.
#pragma once

#include "flash/tile/recentring.cuh"
#include "flash/tile/statistics.cuh"

namespace te_attn::flash {

TE_DEVICE int64_t scratch_index(const Params& params, const Work& work, int head, int query) {
  return head * params.queries.rows.count + work.scratch_row + query;
}

// How many of a tile's queries, from `first` on, the scratch holds.
TE_DEVICE int queries_in_scratch(const Params& params, const Side& queries, int first, int count) {
  return clamped(params.queries.rows.aligned(queries.real.end) - first, 0, count);
}

// The plain statistics of a lane's two rows, when rows are queries.
class RowStatistics {
 public:
  // From `row` of the three arrays.
  TE_DEVICE void load(const float* bases, const float* shifts, const float* deltas, int64_t row) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      bases_[half] = bases[row + 8 * half];
      shifts_[half] = shifts[row + 8 * half];
      deltas_[half] = deltas[row + 8 * half];
    }
  }

  // Works them out for rows `row` and `row` + 8, and writes them to the scratch. Also writes each
  // row's share of the sink's gradient. `add_dots` adds up this lane's share of out . dout.
  template <bool kPrecise, typename AddDots>
  TE_DEVICE void compute(const Params& params, const Side& queries, int batch, int head, int row,
                         AddDots add_dots) {
    // A quad's even lanes finish its first row, and its odd lanes the second.
    const bool odd = threadIdx.x % 2, writes = threadIdx.x % 4 < 2;
    const int own = row + 8 * odd;
    const bool is_real = queries.is_real<true>(own);
    const auto at = [&](const Tensor& tensor) { return queries.statistic_of(tensor, own, head); };
    const auto read = [&](const Tensor& tensor) { return is_real && tensor ? *at(tensor) : 0; };
    const float lse = is_real ? *at(params.outputs.lse) : -kInfinity;
    const float residual = read(params.outputs.lse_residual), dlse = read(params.dlse);

    float dots[2] = {0, 0};
    add_dots(dots);
    const float dot = quad_sum_by_row(dots);

    const ScoreConstants& constants = params.constants;
    Statistics statistics = Statistics::dead();
    float exact_sum = 0;  // of the row's score gradients
    if (lse != -kInfinity) {
      statistics = Statistics::of(constants, lse, residual, (dot - dlse) * constants.keep_rate);
      float dsink = 0;
      if (kPrecise ? params.inputs.sink : params.gradients.dsink) {
        dsink = __expf(sink_of(params, head) - lse - residual) * (dlse - dot);
      }
      if (writes && params.gradients.dsink) *at(params.gradients.dsink) = dsink;
      exact_sum = (dlse - dsink) * constants.keep_rate;
    }
    if constexpr (kPrecise) {
      float exact_sums[2];
      share_rows(exact_sum, exact_sums);
      remainders.start(exact_sums);
      if (params.dq_remainders && writes && is_real) {
        *dq_remainder_of(params, queries, batch, head, own) = -exact_sum;
      }
    }
    const Statistics plain = statistics.plain(constants);
    const QueryScratch& scratch = params.queries;
    if (writes && own < scratch.rows.aligned(queries.real.end)) {
      const int64_t index = head * scratch.rows.count + own +
                            scratch.rows.first_of(params.problem.q, batch, queries.start);
      if (scratch.folded) {
        static_cast<uint4*>(scratch.folded)[index] = statistics.folded(constants);
      } else {
        scratch.base[index] = plain.base, scratch.shift[index] = plain.shift;
        scratch.delta[index] = plain.delta;
      }
    }
    share_rows(plain.shift, shifts_), share_rows(plain.delta, deltas_);
    share_rows(plain.base, bases_);
  }

  // With out and dout read from global memory.
  template <typename Element, int kWidth, bool kPrecise = false>
  TE_DEVICE void compute(const Params& params, const Side& queries, int batch, int head, int row) {
    compute<kPrecise>(params, queries, batch, head, row, [&](float (&dots)[2]) {
      multiply_rows<Element, kWidth, kPrecise>(params, queries, head, row, dots);
    });
  }

  template <typename Config>
  TE_DEVICE void compute(const Params& params, const Work& work, int row_in_tile) {
    compute<typename Config::Element, smaller(round_up(Config::kHeadV, 32), 128), Config::kPrecise>(
        params, work.rows, work.batch, work.head, work.row + row_in_tile);
  }

  TE_DEVICE bool has_large_scores() const {
    return __any_sync(kAllLanes, bases_[0] != 0 || bases_[1] != 0);
  }
  TE_DEVICE float shift(int half, int) const { return shifts_[half]; }
  TE_DEVICE float delta(int half, int) const { return deltas_[half]; }
  TE_DEVICE float base(const float*, int half, int) const { return bases_[half]; }
  TE_DEVICE void fetch_deltas() const {}

  Remainders remainders;  // of a precise pass

 private:
  template <typename Element>
  TE_DEVICE static float add_dot(float sum, const uint4& left, const uint4& right) {
    const auto add_pair = [&](uint32_t a, uint32_t b) {
      if constexpr (kIsFloat32<Element>) {
        sum = fmaf(__uint_as_float(a), __uint_as_float(b), sum);
      } else {
        const float2 x = unpack_pair<Element>(a), y = unpack_pair<Element>(b);
        sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
      }
    };
    add_pair(left.x, right.x), add_pair(left.y, right.y);
    add_pair(left.z, right.z), add_pair(left.w, right.w);
    return sum;
  }

  // The loads of kWidth columns are in flight together.
  template <typename Element, int kWidth, bool kPrecise>
  TE_DEVICE static void multiply_rows(const Params& params, const Side& queries, int head, int row,
                                      float (&dots)[2]) {
    constexpr int kQuadColumns = 4 * 16 / sizeof(Element), kChunks = kWidth / kQuadColumns;
    TE_NO_UNROLL
    for (int first = kQuadColumns / 8 * lane_column(); first < params.problem.head_v;
         first += kWidth) {
      uint4 outs[2][kChunks], residuals[2][kChunks], douts[2][kChunks];
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto load = [&](const Tensor& tensor, uint4(&chunks)[kChunks]) {
          const bool exists = row + 8 * half < queries.real.end && (!kPrecise || tensor);
          const int width = exists ? params.problem.head_v - first : 0;
          const Element* source = queries.row_of<Element>(tensor, row + 8 * half, head) + first;
          TE_UNROLL
          for (int i = 0; i < kChunks; ++i) {
            chunks[i] = kQuadColumns * i < width
                            ? *reinterpret_cast<const uint4*>(source + kQuadColumns * i)
                            : uint4{};
          }
        };
        load(params.outputs.out, outs[half]);
        load(params.dout, douts[half]);
        if constexpr (kPrecise) load(params.outputs.out_residual, residuals[half]);
      }
      TE_UNROLL
      for (int i = 0; i < 2 * kChunks; ++i) {
        dots[i % 2] = add_dot<Element>(dots[i % 2], outs[i % 2][i / 2], douts[i % 2][i / 2]);
        if constexpr (kPrecise) {
          dots[i % 2] = add_dot<Element>(dots[i % 2], residuals[i % 2][i / 2], douts[i % 2][i / 2]);
        }
      }
    }
  }

  float shifts_[2], deltas_[2], bases_[2];
};

}  // namespace te_attn::flash
