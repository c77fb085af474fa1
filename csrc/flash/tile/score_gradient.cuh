// The backward's work between its products, and after the last.
#pragma once

#include "flash/tile/keep_bits.cuh"
#include "flash/tile/masking.cuh"
#include "flash/tile/score_changes.cuh"

namespace te_attn::flash {

TE_DEVICE int64_t scratch_index(const Params& params, const Work& work, int head, int query) {
  return head * params.queries.rows + work.scratch_row + query;
}

// The QueryScratch of a lane's two rows, when rows are queries.
struct RowStatistics {
  float shifts[2], deltas[2], bases[2];

  TE_DEVICE void load(const Params& params, const Work& work, const LaneRows& rows) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t index = scratch_index(params, work, rows.head[half], rows.index[half]);
      const bool exists = rows.index[half] < work.rows.real.end;
      shifts[half] = exists ? params.queries.shift[index] : kInfinity;
      deltas[half] = exists ? params.queries.delta[index] : 0;
      bases[half] = exists && params.queries.base ? params.queries.base[index] : 0;
    }
  }
  TE_DEVICE float shift(int half, int) const { return shifts[half]; }
  TE_DEVICE float delta(int half, int) const { return deltas[half]; }
  TE_DEVICE float base(int half, int) const { return bases[half]; }
};

// The QueryScratch of a tile in shared memory, when columns are queries.
template <typename Config>
struct alignas(16) ColumnStatistics {
  float shifts[Config::kColumns], deltas[Config::kColumns];
  float bases[Config::kFeatured ? Config::kColumns : 4];

  TE_DEVICE float shift(int, int offset) const { return read(shifts, offset); }
  TE_DEVICE float delta(int, int offset) const { return read(deltas, offset); }
  TE_DEVICE float base(int, int offset) const { return read(bases, offset); }

  TE_DEVICE static float read(const float* values, int offset) {
    const float2 pair = *reinterpret_cast<const float2*>(values + lane_column() + offset / 2 * 2);
    return offset % 2 ? pair.y : pair.x;
  }
};

// Turns scores into probabilities.
template <typename Config, int kColumns, typename Statistics>
TE_DEVICE void exponentiate(const ScoreTile& tile, const Statistics& statistics,
                            Fragment<kColumns>& scores) {
  if (Config::kFeatured && tile.params.inputs.bias) {
    scores.for_each([&](float& x, int half, int offset) { x -= statistics.base(half, offset); });
  }
  if (tile.needs_mask) hide_scores<Config>(tile, scores);
  scores.for_each([&](float& x, int half, int offset) {
    x = fast_exp2(fmaf(x, tile.params.constants.log2_unit, -statistics.shift(half, offset)));
  });
}

// From q.k in `probs` and dout.v in `grads`, leaves the probabilities after dropout and the gradient
// of the products; for the bias pass, that of the scores. Neither is yet divided by the keep rate.
// `await_grads` is called before `grads` is touched, so its product may still be running.
template <typename Config, int kColumns, typename Statistics, typename BiasSource, typename Await>
TE_DEVICE void differentiate_scores(const ScoreTile& tile, const Statistics& statistics,
                                    const BiasSource& bias, Fragment<kColumns>& probs,
                                    Fragment<kColumns>& grads, Await await_grads) {
  constexpr bool kNeedsGrads = Config::kPass != Pass::kDv;
  const auto update_grads = [&](auto update) {
    if constexpr (kNeedsGrads) {
      grads.for_each([&](float& grad, int half, int offset) {
        grad = update(grad, probs.at(half, offset), statistics.delta(half, offset));
      });
    }
  };

  if constexpr (!Config::kFeatured) {
    exponentiate<Config>(tile, statistics, probs);
    await_grads();
    update_grads([](float grad, float prob, float delta) { return prob * (grad - delta); });
  } else {
    const Params& params = tile.params;
    KeepBits<Config::kTransposed, kColumns> kept;
    if (params.inputs.seed) kept = KeepBits<Config::kTransposed, kColumns>(tile);
    cap_products(params.constants, probs);
    await_grads();
    if (kNeedsGrads && params.inputs.seed) kept.drop(grads);
    update_grads([](float grad, float, float delta) { return grad - delta; });
    if (Config::kPass != Pass::kDbias && params.constants.cap_input != 0) {
      update_grads([](float grad, float tanh, float) { return grad * fmaf(-tanh, tanh, 1); });
    }
    add_biases(tile, bias, probs);
    exponentiate<Config>(tile, statistics, probs);
    update_grads([](float grad, float prob, float) { return grad * prob; });
    if (Config::kSecondGradient && params.inputs.seed) kept.drop(probs);
  }
}

// Writes the gradients of a warp's held rows.
template <typename Config>
TE_DEVICE void store_gradients(const Params& params, const Work& work, int row_in_tile,
                               const Fragment<Config::kHeadQk>& first,
                               const Fragment<Config::kHeadV>& second) {
  using Element = typename Config::Element;
  const auto store = [&](const auto& fragment, const Tensor& tensor, int width, float scale) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = work.row + row_in_tile + 8 * half;
      store_row<Element>(fragment, half,
                         {work.rows.row_of<Element>(tensor, row, work.part),
                          row < work.rows.real.end ? width : 0, scale,
                          Config::kFeatured && !work.rows.is_real<true>(row)});
    }
  };
  const Gradients& gradients = params.gradients;
  if constexpr (Config::kFirstGradient) {
    store(first, Config::kTransposed ? gradients.dk : gradients.dq, params.problem.head_qk,
          params.constants.gradient_scale);
  }
  if constexpr (Config::kSecondGradient) {
    store(second, gradients.dv, params.problem.head_v, params.constants.keep_scale);
  }
}

// The sums of dq are kept as fragments of 16 queries: from here on, lane l's elements 4i to 4i + 3
// lie at 128i + 4l.
TE_DEVICE float* dq_sums_at(const Params& params, int64_t query_index, int column) {
  return params.queries.dq_sums + query_index * params.queries.dq_width + 16 * column;
}

}  // namespace te_attn::flash
