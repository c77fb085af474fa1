// The backward's work between its products, and after the last.
#pragma once

#include "flash/tile/keep_bits.cuh"
#include "flash/tile/masking.cuh"
#include "flash/tile/operand_pair.cuh"
#include "flash/tile/row_statistics.cuh"
#include "flash/tile/score_changes.cuh"

namespace te_attn::flash {

// Sends a tile down the path that subtracts bases, if it needs that.
template <typename Statistics>
TE_DEVICE ScoreTile noting_large_scores(ScoreTile tile, const Statistics& statistics) {
  tile.has_large_scores = statistics.has_large_scores();
  tile.needs_mask |= tile.has_large_scores;
  return tile;
}

// Turns capped products into probabilities.
template <typename Config, int kColumns, typename Statistics, typename BiasSource, typename Hide>
TE_DEVICE void recompute_probs(const ScoreTile& tile, const Statistics& statistics,
                               const BiasSource& bias, Hide hide, Fragment<kColumns>& scores) {
  add_biases<Config>(tile, bias, scores);
  if (!std::is_same_v<Hide, HideNothing> && tile.has_large_scores) {
    const float* bases = tile.params.queries.base +
                         scratch_index(tile.params, tile.work, tile.rows.head[0], tile.column);
    scores.for_each(
        [&](float& x, int half, int offset) { x -= statistics.base(bases, half, offset); });
  }
  hide(scores);
  scores.for_each([&](float& x, int half, int offset) {
    x = fast_exp2(fmaf(x, tile.params.constants.log2_unit, -statistics.shift(half, offset)));
  });
}

// From q.k in `probs` and dout.v in `grads`, leaves the probabilities after dropout and the
// gradient of the products; for the bias pass, that of the scores. Neither is yet divided by the
// keep rate. `await_grads` is called before `grads` is touched, so its product may still be
// running.
template <typename Config, int kColumns, typename Statistics, typename BiasSource, typename Await>
TE_DEVICE void differentiate_scores(const ScoreTile& tile, Statistics& statistics,
                                    const BiasSource& bias, const KeepBits<Config, kColumns>& kept,
                                    Fragment<kColumns>& probs, Fragment<kColumns>& grads,
                                    Await await_grads) {
  constexpr bool kNeedsGrads = Config::kPass != Pass::kDv;
  constexpr bool kRecentres = Config::kPrecise && Config::kPass == Pass::kDq;
  constexpr bool kThroughFunction =
      Config::kHasFunction && kNeedsGrads && Config::kPass != Pass::kDbias;
  const unsigned features = tile.params.features;
  const bool drops = Config::has(kDropout, features);
  const auto update_grads = [&](auto update) {
    if constexpr (kNeedsGrads) {
      grads.for_each([&](float& grad, int half, int offset) {
        grad = update(grad, probs.at(half, offset), statistics.delta(half, offset));
      });
    }
  };

  if constexpr (Config::may_have(kSoftcap)) {
    // The cap's derivative is taken while the tanh is still at hand.
    cap_products<Config>(tile.params, probs);
    await_grads();
    if (kNeedsGrads && drops) kept.drop(grads);
    update_grads([](float grad, float, float delta) { return grad - delta; });
    [[maybe_unused]] const Fragment<kColumns> uncapped = grads;
    if (Config::kPass != Pass::kDbias && Config::has(kSoftcap, features)) {
      update_grads([](float grad, float tanh, float) { return grad * fmaf(-tanh, tanh, 1); });
    }
    if constexpr (kThroughFunction) Config::multiply_by_slope(tile, probs, grads);
    with_mask<Config, kColumns, false>(
        tile, [&](auto hide) { recompute_probs<Config>(tile, statistics, bias, hide, probs); });
    if constexpr (kRecentres) {
      // The sum that is known is that of the gradients of the capped scores.
      probs.for_each([&](float prob, int half, int offset) {
        statistics.remainders.add(half,
                                  prob * (uncapped.at(half, offset) - grads.at(half, offset)));
      });
    }
    update_grads([](float grad, float prob, float) {
      return kThroughFunction && prob == 0 ? 0 : grad * prob;
    });
    if (Config::kSecondGradient && drops) kept.drop(probs);
  } else {
    [[maybe_unused]] const Fragment<kColumns> products = probs;
    with_mask<Config, kColumns, true>(tile, [&](auto hide) {
      recompute_probs<Config>(tile, statistics, bias, hide, probs);
      if (kNeedsGrads) statistics.fetch_deltas();
    });
    await_grads();
    probs.for_each([&](float& prob, int half, int offset) {
      const float survivor = drops && !kept.keeps(half, offset) ? 0 : prob;
      if constexpr (kNeedsGrads) {
        float& grad = grads.at(half, offset);
        const float delta = statistics.delta(half, offset);
        grad = drops ? fmaf(survivor, grad, -prob * delta) : prob * (grad - delta);
      }
      prob = survivor;
    });
    if constexpr (kThroughFunction) Config::backpropagate(tile, products, grads);
  }
  if constexpr (kRecentres) statistics.remainders.template add<Config>(tile, grads);
}

// Scales and rounds the gradient of a warp's held rows: the first of the pair, or the second.
template <typename Config, bool kFirst, int kWidth>
TE_DEVICE auto finish_gradient(const Params& params, const Work& work, int row_in_tile,
                               const Fragment<kWidth>& gradient) {
  const auto scale_of = [&](int row) {
    constexpr bool kWritesPadding = Config::kHoles || Config::kIsWhole;
    if (kWritesPadding && !work.rows.is_real<Config::kHoles>(work.row + row)) return 0.f;
    return kFirst ? params.constants.gradient_scale : params.constants.keep_scale;
  };
  return to_result<typename Config::Element>(gradient,
                                             {scale_of(row_in_tile), scale_of(row_in_tile + 8)});
}

// The strip of a side's sums that begins at `row`.
TE_DEVICE float* strip_of(const GradientSums& sums, const Extent& extent, const Work& work,
                          const Side& side, int part, int row, int column = 0) {
  return sums.strip_at(part, sums.rows.first_of(extent, work.batch, side.start) + row, column);
}

// Leaves a warp's share of dk or dv in the sums, for keys that several blocks share.
template <int kWidth>
TE_DEVICE void leave_in_sums(const Params& params, const GradientSums& sums, const Work& work,
                             int row_in_tile, const Fragment<kWidth>& gradient, int column) {
  const int row = work.row + row_in_tile - lane_row();
  if (row >= work.rows.real.end) return;
  const bool adds = sums.parts == 1;
  float* strip = strip_of(sums, params.problem.kv, work, work.rows, adds ? work.kv_head : work.part,
                          row, column) +
                 4 * lane_index();
  TE_UNROLL
  for (int i = 0; i < kWidth / 8; ++i) {
    const float* values = gradient.value + 4 * i;
    if (column + 8 * i >= sums.width) break;
    if (adds) {
      add_to_global(strip + 128 * i, values);
    } else {
      *reinterpret_cast<float4*>(strip + 128 * i) = {values[0], values[1], values[2], values[3]};
    }
  }
}

template <typename Config>
TE_DEVICE bool leaves_sums(const Params& params) {
  return Config::kTransposed && !Config::kIsWhole && params.dk_sums;
}

// Straight from registers to global memory. The fragments may be one of several slices of a head.
template <typename Config, int kFirstWidth, int kSecondWidth>
TE_DEVICE void store_gradients(const Params& params, const Work& work, int row_in_tile,
                               const Fragment<kFirstWidth>& first,
                               const Fragment<kSecondWidth>& second, int slice = 0) {
  using Element = typename Config::Element;
  if (leaves_sums<Config>(params)) {
    if constexpr (Config::kFirstGradient)
      leave_in_sums(params, params.dk_sums, work, row_in_tile, first, slice * kFirstWidth);
    if constexpr (Config::kSecondGradient)
      leave_in_sums(params, params.dv_sums, work, row_in_tile, second, slice * kSecondWidth);
    return;
  }
  const OperandPair targets = result_pair(params, Config::kPass);
  const int row = work.row + row_in_tile;
  const LaneRows rows{{row, row + 8}, {work.part, work.part}};
  const int end = Config::kIsWhole ? params.problem.kv.rows : work.rows.real.end;
  if constexpr (Config::kFirstGradient) {
    store_rows<Element>(finish_gradient<Config, true>(params, work, row_in_tile, first),
                        targets.first, work.rows, rows, end, slice * kFirstWidth);
  }
  if constexpr (Config::kSecondGradient) {
    store_rows<Element>(finish_gradient<Config, false>(params, work, row_in_tile, second),
                        targets.second, work.rows, rows, end, slice * kSecondWidth);
  }
}

}  // namespace te_attn::flash
