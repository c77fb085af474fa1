// The forward's work between its two products, and after the last.
#pragma once

#include "flash/tile/finished_row.cuh"
#include "flash/tile/keep_bits.cuh"
#include "flash/tile/masking.cuh"
#include "flash/tile/score_changes.cuh"
#include "flash/tile/statistics.cuh"

namespace te_attn::flash {

template <int kHead>
TE_DEVICE void rescale_rows(Fragment<kHead>& out, const float (&factors)[2]) {
  if (!__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) return;
  out.for_each([&](float& value, int half, int) { value *= factors[half]; });
}

// The running maximum and sum of a lane's two rows. A row's bits depend on its own scores alone:
// the warp's votes choose only how the same values are arrived at.
template <typename Config>
class OnlineSoftmax {
  static constexpr int kColumns = Config::kColumns;
  using Element = typename Config::Element;
  using Scores = Fragment<kColumns>;
  static constexpr bool kIsPrecise = Config::kPrecise && !kIsFloat32<Element>;

  // What is still to be subtracted from the scores.
  struct Origins {
    float of_row[2];
  };
  // Of this lane's share of one tile.
  struct Maxima {
    float of_row[2];
  };
  struct Sums {
    float of_row[2], rounded[2];
  };

 public:
  using Probs = Rounded<Element, kColumns>;
  using Kept = std::conditional_t<kIsFloat32<Element>, KeepBits<Config, kColumns>,
                                  KeepSigns<Config, kColumns>>;

  // What normalising a row needs. The four lanes of a quad share two rows: the even lanes hold the
  // first row's total, and the odd lanes the second's.
  struct RowTotal {
    float sum;
    float scale;  // of the row's output
  };

  // Whether update_after_screening may be used. A feature such as a bias is faster with the bet,
  // which overlaps it with the exponentials. Tall precise tiles have no registers for both.
  static constexpr bool kMayScreen = Config::kSkipsRowMax && !Config::kServed &&
                                     !Config::kHasFunction &&
                                     Config::kEncoding == Encoding::kWide &&
                                     !(kIsPrecise && Config::kHasOnes && Config::kGroups > 2);

  // Turns products into unnormalised probabilities, with dropout applied. `make_room` is called
  // before `probs` is written.
  template <typename BiasSource, typename MakeRoom>
  TE_DEVICE void update(const ScoreTile& tile, const BiasSource& bias, const Kept& kept,
                        Scores& scores, Probs& probs, MakeRoom make_room) {
    finish_and_mask_scores(tile, bias, scores);
    const Origins origins = raise_max(tile.params.constants, scores, lane_maxima(scores));
    make_room();
    add(exponentiate(tile, kept, scores, origins.of_row, probs));
  }

  // The same, on the bet that no row's maximum needs raising. Finding the maxima takes a quarter
  // of the softmax's time, and the sums tell as well whether they were needed.
  // Returns whether the maxima may have moved.
  template <typename BiasSource, typename MakeRoom>
  TE_DEVICE bool update_with_stale_max(const ScoreTile& tile, const BiasSource& bias,
                                       const Kept& kept, Scores& scores, Probs& probs,
                                       MakeRoom make_room) {
    const bool bets = is_settled_;
    const ScoreConstants& constants = tile.params.constants;
    Origins origins;
    if (!bets) {
      finish_and_mask_scores(tile, bias, scores);
      origins = raise_max(constants, scores, lane_maxima(scores));
    }
    make_room();
    if (bets) {
      Sums sums;
      with_mask<Config, kColumns, true>(tile, [&](auto hide) {
        finish_scores(tile, bias, hide, scores);
        sums = exponentiate(tile, kept, scores, max_, probs);
      });
      if (add_if_bet_is_won(sums)) return false;
      origins = raise_max(constants, scores, lane_maxima(scores));
      // Many scores just short of the slack would lose every later bet too, and so would a trend
      // that rises from tile to tile.
      const bool stayed = __all_sync(kAllLanes, correction_[0] == 1 && correction_[1] == 1);
      if (stayed || kHasTrend) --lost_bets_left_;
    }
    add(exponentiate(tile, kept, scores, origins.of_row, probs));
    return true;
  }

  // The bet alone, on a tile with no mask or feature. If this returns false, the tile needs
  // `update`. The first columns are exponentiated before `make_room`, which may have to wait.
  template <int kEarlyColumns, typename MakeRoom>
  TE_DEVICE bool try_bet(const ScoreConstants& constants, const Scores& scores, Probs& probs,
                         MakeRoom make_room) {
    Scores weights;
    // An unsettled bet is lost anyway. These tests keep ptxas from moving work across the wait.
    weights.for_each([](float& weight, int, int) { leave_undefined(weight); });
    if (is_settled_) exponentiate_columns<0, kEarlyColumns>(constants, scores, max_, weights);
    make_room();
    if (kEarlyColumns == 0 && !is_settled_) return false;
    exponentiate_columns<kEarlyColumns, kColumns>(constants, scores, max_, weights);
    return add_if_bet_is_won(round_and_sum(weights, probs), is_settled_);
  }

  // For scores that would lose bets too often. Each lane makes sure that its own scores raise
  // no maximum, which is quicker than finding the rows'. Returns whether the maxima may have moved.
  template <typename BiasSource, typename MakeRoom>
  TE_DEVICE bool update_after_screening(const ScoreTile& tile, const BiasSource& bias,
                                        const Kept& kept, Scores& scores, Probs& probs,
                                        MakeRoom make_room) {
    const ScoreConstants& constants = tile.params.constants;
    finish_and_mask_scores(tile, bias, scores);
    Maxima maxima = positive_lane_maxima(scores);
    const auto passes = [&](int half) {
      return __float_as_int(maxima.of_row[half]) >= limits_[half];
    };
    const bool may_move = __any_sync(kAllLanes, passes(0) | passes(1));
    Origins origins{{max_[0], max_[1]}};
    if (may_move) {
      if (__any_sync(kAllLanes, smaller(limits_[0], limits_[1]) < 0)) maxima = lane_maxima(scores);
      origins = raise_max(constants, scores, maxima);
    }
    make_room();
    add(exponentiate(tile, kept, scores, origins.of_row, probs));
    return may_move;
  }

  // As try_bet, on sums that are yet to be descaled: that then costs nothing.
  template <typename Product>
  TE_DEVICE bool try_bet_descaling(const ScoreConstants& constants, const Product& product,
                                   Probs& probs) {
    if (!is_settled_) return false;
    Scores weights;
    float chains[2][4] = {};  // four for each row, so that an addition seldom waits for the last
    weights.for_each([&](float& weight, int half, int column) {
      const float shift = (product.offset(half, column) - max_[half]) * constants.log2_unit;
      const float factor = product.factor(half, column) * constants.log2_unit;
      weight = fast_exp2(fmaf(product.sum(half, column), factor, shift));
      chains[half][column / 8 % 4] += weight;
    });
    const auto total = [](const float (&chain)[4]) {
      return (chain[0] + chain[1]) + (chain[2] + chain[3]);
    };
    const Sums sums{{total(chains[0]), total(chains[1])}};
    probs = to_operand<typename Config::Probability>(weights);
    return add_if_bet_is_won(sums);
  }

  TE_DEVICE bool is_settled() const { return is_settled_; }
  TE_DEVICE bool is_spread_widely() const { return is_spread_widely_; }
  TE_DEVICE float max(int half) const { return max_[half]; }
  TE_DEVICE float correction(int half) const { return correction_[half]; }
  TE_DEVICE float sum(int half) const { return quad_sum(sum_[half]); }

  // For a kernel whose P V also sums the rounded probabilities.
  TE_DEVICE void take_rounded_sums(const Fragment<8>& sums) {
    rounded_sum_[0] = sums.at(0, 0) / 4, rounded_sum_[1] = sums.at(1, 0) / 4;
  }

  // An output that is to be joined with others, and then divided by the sum of all their sum().
  template <int kHead>
  TE_DEVICE Fragment<kHead> as_part(Fragment<kHead> out) const {
    if constexpr (kIsPrecise) {
      const float factors[2] = {renormalisation(sum(0), quad_sum(rounded_sum_[0])),
                                renormalisation(sum(1), quad_sum(rounded_sum_[1]))};
      out.for_each([&](float& value, int half, int) { value *= factors[half]; });
    }
    return out;
  }

  // Brings what was accumulated before the latest update to that update's maximum. With
  // kHasMoved, it does not first ask whether there is anything to do.
  template <bool kHasMoved = false, int kHead>
  TE_DEVICE void rescale(Fragment<kHead>& out) const {
    if constexpr (kHasMoved) {
      out.for_each([&](float& value, int half, int) { value *= correction_[half]; });
    } else {
      rescale_rows(out, correction_);
    }
  }

  // Writes the rows' statistics. This needs no output, so it may run during the last P V.
  TE_DEVICE RowTotal finish_rows(const Params& params, const Work& work,
                                 const LaneRows& rows) const {
    const bool odd = threadIdx.x % 2;
    const auto mine = [&](const auto& pair) { return odd ? pair[1] : pair[0]; };
    const float sum = quad_sum_by_row(sum_);

    const int row = mine(rows.index), head = mine(rows.head);
    const bool writes = row < work.rows.real.end && threadIdx.x % 4 < 2;
    const bool hole = Config::kHoles && !work.rows.is_real<true>(row);
    const float sink = Config::kPass == Pass::kDecode ? sink_of(params, head) : work.sink;
    const float scale = finish_row(params, work.rows, row, head, hole ? -kInfinity : mine(max_),
                                   hole ? 0 : sum, hole ? -kInfinity : sink, writes);
    if (Config::kGeneral && params.outputs.row_max && writes && !hole && sum > 0) {
      *work.rows.statistic_of(params.outputs.row_max, row, head) =
          mine(top_) * params.constants.unit;
    }
    return {sum, scale};
  }

  // The finished rows' output, which starts at `column`.
  template <int kHead>
  TE_DEVICE Rounded<Element, kHead> normalise(const Params& params, const Work& work,
                                              const LaneRows& rows, RowTotal total,
                                              const Fragment<kHead>& out, int column = 0) const {
    if constexpr (kIsPrecise) {
      const float factor = renormalisation(total.sum, quad_sum_by_row(rounded_sum_));
      if (total.scale != 0) total.scale *= factor;  // a hole's sums may be NaN
    }
    float scales[2];
    share_rows(total.scale, scales);
    if constexpr (kIsPrecise) {
      return round_keeping_residual(params.outputs.out_residual, work.rows, rows, out, scales,
                                    column);
    } else {
      return to_result<Element>(out, scales);
    }
  }

  // Writes the output from `column` on, or one split's share of it.
  template <int kHead>
  TE_DEVICE void store(const Params& params, const Work& work, const LaneRows& rows,
                       const Fragment<kHead>& out, int column = 0) const {
    if (Config::kPass == Pass::kDecode && params.parts.out) {
      store_part(params, work, rows, out, column);
    } else {
      const RowTotal total = finish_rows(params, work, rows);
      store_rows<Element>(normalise(params, work, rows, total, out, column), params.outputs.out,
                          work.rows, rows, work.rows.real.end, column);
    }
  }

 private:
  // Under this, no score has passed its row's maximum by the slack.
  static constexpr float kLargestSum = 0.99f * (1 << ScoreConstants::kMostSlack);
  static constexpr int kEveryScore = -0x7FFFFFFF - 1;
  // Scores that change with distance have wide gaps within a tile, which then foretell nothing.
  static constexpr bool kHasTrend = (Config::kRequired & kAlibi) || Config::kHasFunction;
  // From a row's maximum in a tile down to one of its scores, in powers of two.
  static constexpr float kWideGap = 20, kMaskedGap = 1024;

  // Leaves an unnormalised result for merge_splits.
  template <int kHead>
  TE_DEVICE void store_part(const Params& params, const Work& work, const LaneRows& rows,
                            const Fragment<kHead>& out, int column) const {
    const int split = params.schedule.splits.remainder(work.part), width = params.problem.head_v;
    const Fragment<kHead> values = as_part(out);
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(sum_[half]);
      if (rows.index[half] >= work.rows.real.end) continue;
      const int64_t part = first_part(params, work.rows, rows.index[half], rows.head[half]) + split;
      params.parts.max[part] = max_[half];
      params.parts.sum[part] = sum;
      store_row(values, half, params.parts.out + part * width + column, width - column);
    }
  }

  // Rounds the output, and stores what the rounding lost. A wide one goes a part at a time, since
  // the registers cannot hold the float32 values, the rounded ones and the residual together.
  template <int kHead>
  TE_DEVICE static Operand<kHead> round_keeping_residual(const Tensor& residual, const Side& side,
                                                         const LaneRows& rows,
                                                         const Fragment<kHead>& out,
                                                         const float (&scales)[2], int column) {
    constexpr int kPart = kHead > 160 ? 32 : kHead;
    static_assert(kHead % kPart == 0);
    Operand<kHead> result;
    TE_UNROLL
    for (int first = 0; first < kHead; first += kPart) {
      Fragment<kPart> part;
      part.for_each([&](float& value, int half, int at) { value = out.at(half, first + at); });
      const Operand<kPart> rounded = to_result<Element>(part, scales);
      if (residual) {
        store_rows<Element>(lost_to_rounding(part, scales, rounded), residual, side, rows,
                            side.real.end, column + first);
      }
      TE_UNROLL
      for (int i = 0; i < kPart / 4; ++i) {
        result.step[first / 16 + i / 4][i % 4] = rounded.step[i / 4][i % 4];
      }
    }
    return result;
  }

  template <int kHead>
  TE_DEVICE static Operand<kHead> lost_to_rounding(const Fragment<kHead>& out,
                                                   const float (&scales)[2],
                                                   const Operand<kHead>& result) {
    Fragment<kHead> lost = to_fragment<Element>(result);
    lost.for_each([&](float& value, int half, int offset) {
      value = fmaf(out.at(half, offset), scales[half], -value);
    });
    return to_result<Element>(lost, {scales[0] == 0 ? 0.f : 1, scales[1] == 0 ? 0.f : 1});
  }

  template <typename BiasSource, typename Hide>
  TE_DEVICE static void finish_scores(const ScoreTile& tile, const BiasSource& bias, Hide hide,
                                      Scores& scores) {
    cap_products<Config>(tile.params, scores);
    add_biases<Config>(tile, bias, scores);
    hide(scores);
  }

  template <typename BiasSource>
  TE_DEVICE static void finish_and_mask_scores(const ScoreTile& tile, const BiasSource& bias,
                                               Scores& scores) {
    with_mask<Config, kColumns, false>(tile,
                                       [&](auto hide) { finish_scores(tile, bias, hide, scores); });
  }

  template <int kBegin, int kEnd>
  TE_DEVICE static void exponentiate_columns(const ScoreConstants& constants, const Scores& scores,
                                             const float (&origin)[2], Scores& weights) {
    const float log2_unit = constants.log2_unit;
    const float shift[2] = {origin[0] * log2_unit, origin[1] * log2_unit};
    weights.for_each([&](float& weight, int half, int column) {
      if (kBegin <= column && column < kEnd) {
        weight = fast_exp2(fmaf(scores.at(half, column), log2_unit, -shift[half]));
      }
    });
  }

  TE_DEVICE static Sums round_and_sum(Scores weights, Probs& probs) {
    Sums sums{};
    probs = to_operand<typename Config::Probability>(weights);
    weights.for_each([&](float weight, int half, int) { sums.of_row[half] += weight; });
    if constexpr (kIsPrecise && !Config::kHasOnes) add_row_sums<Element>(probs, sums.rounded);
    return sums;
  }

  TE_DEVICE static Sums exponentiate(const ScoreTile& tile, const Kept& kept, const Scores& scores,
                                     const float (&origin)[2], Probs& probs) {
    Scores weights;
    exponentiate_columns<0, kColumns>(tile.params.constants, scores, origin, weights);
    const Sums sums = round_and_sum(weights, probs);
    if (Config::has(kDropout, tile.params.features)) kept.drop(probs);
    return sums;
  }

  TE_DEVICE void add(const Sums& sums) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      sum_[half] += sums.of_row[half];
      if constexpr (kIsPrecise) rounded_sum_[half] += sums.rounded[half];
    }
  }

  TE_DEVICE bool add_if_bet_is_won(const Sums& sums, bool may_win = true) {
    const bool fits = sums.of_row[0] + sums.of_row[1] < kLargestSum;
    if (!__all_sync(kAllLanes, may_win & fits)) return false;
    add(sums);
    return true;
  }

  // What makes an output's divisor the sum of the probabilities as they were rounded for P V.
  TE_DEVICE static float renormalisation(float sum, float rounded_sum) {
    return rounded_sum == 0 ? 1 : __fdividef(sum, rounded_sum);
  }

  TE_DEVICE static Maxima lane_maxima(const Scores& scores) {
    Maxima maxima;
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float even = scores.at(half, 0), odd = scores.at(half, 1);
      TE_UNROLL
      for (int offset = 8; offset < kColumns; offset += 8) {
        even = fmaxf(even, scores.at(half, offset));
        odd = fmaxf(odd, scores.at(half, offset + 1));
      }
      maxima.of_row[half] = fmaxf(even, odd);
    }
    return maxima;
  }

  // A faster lane_maxima, which gives some negative score in place of a negative maximum. As
  // integers, floats keep their order unless both are negative, and Hopper compares three at once.
  TE_DEVICE static Maxima positive_lane_maxima(const Scores& scores) {
    Maxima maxima;
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto bits = [&](int offset) { return __float_as_int(scores.at(half, offset)); };
      int chains[2] = {larger(bits(0), bits(1)), bits(8)};
      TE_UNROLL
      for (int offset = 16; offset < kColumns; offset += 8) {
        int& chain = chains[offset / 8 % 2];
        chain = __vimax3_s32(chain, bits(offset), bits(offset + 1));
      }
      maxima.of_row[half] = __int_as_float(__vimax3_s32(chains[0], chains[1], bits(9)));
    }
    return maxima;
  }

  // A maximum moves only when it is passed by more than the slack, so after the first tiles the
  // output is seldom rescaled.
  TE_DEVICE Origins raise_max(const ScoreConstants& constants, Scores& scores,
                              const Maxima& maxima) {
    const float tile_max[2] = {quad_max(maxima.of_row[0]), quad_max(maxima.of_row[1])};
    Origins origins;
    bool is_large[2];
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool raises = tile_max[half] > max_[half] + constants.max_slack;
      correction_[half] =
          raises ? fast_exp2((max_[half] - tile_max[half]) * constants.log2_unit) : 1;
      sum_[half] = __fmul_rn(sum_[half], correction_[half]);
      rounded_sum_[half] = __fmul_rn(rounded_sum_[half], correction_[half]);
      max_[half] = raises ? tile_max[half] : max_[half];
      origins.of_row[half] = max_[half] == -kInfinity ? 0 : max_[half];
      if (Config::kGeneral) top_[half] = fmaxf(top_[half], tile_max[half]);
      is_large[half] = is_large_score(constants, max_[half]);
      const int limit = __float_as_int(max_[half] + constants.max_slack);
      limits_[half] = is_large[half] || limit < 0 ? kEveryScore : limit + 1;
    }
    const bool any_is_large = __any_sync(kAllLanes, is_large[0] || is_large[1]);
    if constexpr (Config::kSkipsRowMax) {
      // Among scores that are spread widely, a new maximum is likely to be far above the old.
      const float gap = (tile_max[1] - scores.at(1, 0)) * constants.log2_unit;
      is_spread_widely_ =
          __popc(__ballot_sync(kAllLanes, gap > kWideGap && gap < kMaskedGap)) >= 16;
      // Where there is screening to turn to, the kernel decides whether bets are worth making.
      const bool is_worth_betting =
          kMayScreen || (lost_bets_left_ > 0 && (kHasTrend || !is_spread_widely_));
      is_settled_ = !any_is_large && constants.max_slack > 0 && is_worth_betting;
    }
    if (any_is_large) {
      // Such a row's maximum is subtracted before its scores are scaled, which is exact.
      const float early[2] = {is_large[0] ? origins.of_row[0] : 0,
                              is_large[1] ? origins.of_row[1] : 0};
      scores.for_each([&](float& score, int half, int) { score -= early[half]; });
      origins.of_row[0] -= early[0], origins.of_row[1] -= early[1];
    }
    return origins;
  }

  float max_[2] = {-kInfinity, -kInfinity};
  float top_[2] = {-kInfinity, -kInfinity};  // the true maxima, which only General keeps
  float sum_[2] = {0, 0};                    // this lane's share
  float rounded_sum_[2] = {0, 0};            // likewise, in a precise kernel
  float correction_[2];
  // A score needs raise_max if its bits, as an integer, reach its row's limit. Where the maximum is
  // large or very negative, every score does.
  int limits_[2] = {kEveryScore, kEveryScore};
  int lost_bets_left_ = 2;
  bool is_spread_widely_ = false;  // as of the last tile whose maxima were found
  bool is_settled_ = false;        // the warp's rows have maxima of moderate size, likely to last
};

}  // namespace te_attn::flash
