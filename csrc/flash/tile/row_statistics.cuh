// What the backward needs to know of each query, from the forward's results.
#pragma once

#include "flash/tile/score_tile.cuh"

namespace te_attn::flash {

TE_DEVICE int64_t scratch_index(const Params& params, const Work& work, int head, int query) {
  return head * params.queries.rows + work.scratch_row + query;
}

// The QueryScratch of a tile's queries, in shared memory.
template <typename Config>
struct alignas(16) SharedStatistics {
  static constexpr int kQueries = Config::kTransposed ? Config::kColumns : Config::kRows;

  float shifts[kQueries], deltas[kQueries];
  float bases[Config::may_have(kBias) ? kQueries : 4];

  // These serve when columns are queries.
  TE_DEVICE float shift(int, int offset) const { return read(shifts, offset); }
  TE_DEVICE float delta(int, int offset) const { return read(deltas, offset); }
  TE_DEVICE float base(int, int offset) const { return read(bases, offset); }
  TE_DEVICE void fetch_deltas() const {}

  TE_DEVICE static float read(const float* values, int offset) {
    const float2 pair = *reinterpret_cast<const float2*>(values + lane_column() + offset / 2 * 2);
    return offset % 2 ? pair.y : pair.x;
  }
};

// The QueryScratch of a lane's two rows, when rows are queries.
class RowStatistics {
 public:
  template <typename Config>
  TE_DEVICE void load(const SharedStatistics<Config>& shared, int row_in_tile) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      shifts_[half] = shared.shifts[row_in_tile + 8 * half];
      deltas_[half] = shared.deltas[row_in_tile + 8 * half];
      bases_[half] = shared.bases[row_in_tile + 8 * half];
    }
  }

  TE_DEVICE void load(const QueryScratch& scratch, int64_t index) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      shifts_[half] = scratch.shift[index + 8 * half];
      deltas_[half] = scratch.delta[index + 8 * half];
      bases_[half] = scratch.base[index + 8 * half];
    }
  }

  // Works them out for rows `row` and `row` + 8, and writes them to the scratch, whose element
  // `origin` is the sequence's first. Also writes each row's share of the sink's gradient.
  template <typename Element, int kWidth>
  TE_DEVICE void compute(const Params& params, const Side& queries, int head, int row,
                         int64_t origin) {
    // A quad's even lanes finish its first row, and its odd lanes the second.
    const bool odd = threadIdx.x % 2, writes = threadIdx.x % 4 < 2;
    const int own = row + 8 * odd;
    const bool is_real = queries.is_real<true>(own);
    const auto at = [&](const Tensor& tensor) { return queries.statistic_of(tensor, own, head); };
    const auto read = [&](const Tensor& tensor) { return is_real && tensor ? *at(tensor) : 0; };
    const float lse = is_real ? *at(params.outputs.lse) : -kInfinity;
    const float residual = read(params.outputs.lse_residual), dlse = read(params.dlse);

    float dots[2];
    multiply_rows<Element, kWidth>(params, queries, head, row, dots);
    const float dot = quad_sum_by_row(dots);

    float shift = kInfinity, delta = 0, base = 0;
    if (lse != -kInfinity) {
      base = params.queries.base ? lse : 0;
      shift = (lse - base + residual) * kLog2E;
      delta = (dot - dlse) * params.constants.keep_rate;
      if (writes && params.gradients.dsink) {
        *at(params.gradients.dsink) = __expf(sink_of(params, head) - lse - residual) * (dlse - dot);
      }
    }
    if (writes) {
      params.queries.shift[origin + own] = shift;
      params.queries.delta[origin + own] = delta;
      if (params.queries.base) params.queries.base[origin + own] = base;
    }
    share_rows(shift, shifts_), share_rows(delta, deltas_), share_rows(base, bases_);
  }

  template <typename Config>
  TE_DEVICE void compute(const Params& params, const Work& work, int row_in_tile) {
    compute<typename Config::Element, smaller(Config::kHeadV, 128)>(
        params, work.rows, work.head, work.row + row_in_tile,
        scratch_index(params, work, work.head, 0));
  }

  TE_DEVICE float shift(int half, int) const { return shifts_[half]; }
  TE_DEVICE float delta(int half, int) const { return deltas_[half]; }
  TE_DEVICE float base(int half, int) const { return bases_[half]; }
  TE_DEVICE void fetch_deltas() const {}

 private:
  template <typename Element>
  TE_DEVICE static float add_dot(float sum, const uint4& left, const uint4& right) {
    const auto add_pair = [&](uint32_t a, uint32_t b) {
      const float2 x = unpack_pair<Element>(a), y = unpack_pair<Element>(b);
      sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
    };
    add_pair(left.x, right.x), add_pair(left.y, right.y);
    add_pair(left.z, right.z), add_pair(left.w, right.w);
    return sum;
  }

  // This lane's share of out . dout. The loads of kWidth columns are in flight together.
  template <typename Element, int kWidth>
  TE_DEVICE static void multiply_rows(const Params& params, const Side& queries, int head, int row,
                                      float (&dots)[2]) {
    constexpr int kChunks = kWidth / 32;
    dots[0] = dots[1] = 0;
    TE_NO_UNROLL
    for (int first = 4 * lane_column(); first < params.problem.head_v; first += kWidth) {
      uint4 outs[2][kChunks], douts[2][kChunks];
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int width = row + 8 * half < queries.real.end ? params.problem.head_v - first : 0;
        const auto load = [&](const Tensor& tensor, uint4(&chunks)[kChunks]) {
          const Element* source = queries.row_of<Element>(tensor, row + 8 * half, head) + first;
          TE_UNROLL
          for (int i = 0; i < kChunks; ++i) {
            chunks[i] = 32 * i < width ? *reinterpret_cast<const uint4*>(source + 32 * i) : uint4{};
          }
        };
        load(params.outputs.out, outs[half]);
        load(params.dout, douts[half]);
      }
      TE_UNROLL
      for (int i = 0; i < 2 * kChunks; ++i) {
        dots[i % 2] = add_dot<Element>(dots[i % 2], outs[i % 2][i / 2], douts[i % 2][i / 2]);
      }
    }
  }

  float shifts_[2], deltas_[2], bases_[2];
};

}  // namespace te_attn::flash
