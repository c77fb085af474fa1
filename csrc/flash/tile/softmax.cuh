// The forward's work between its two products, and after the last.
#pragma once

#include "flash/tile/finished_row.cuh"
#include "flash/tile/keep_bits.cuh"
#include "flash/tile/masking.cuh"
#include "flash/tile/score_changes.cuh"

namespace te_attn::flash {

// The running maximum and sum of a lane's two rows.
template <typename Config>
class OnlineSoftmax {
 public:
  // Turns products into unnormalised probabilities, with dropout applied.
  template <int kColumns, typename BiasSource>
  TE_DEVICE void update(const ScoreTile& tile, const BiasSource& bias, Fragment<kColumns>& scores) {
    const Params& params = tile.params;
    if constexpr (Config::kFeatured) {
      cap_products(params.constants, scores);
      add_biases(tile, bias, scores);
    }
    if (tile.needs_mask) hide_scores<Config>(tile, scores);

    float origin[2];
    raise_max(params.constants, scores, origin);
    if (Config::kFeatured && params.inputs.bias) {
      // A biased score may be too large to scale before the maximum has left it.
      scores.for_each([&](float& score, int half, int) { score -= origin[half]; });
      origin[0] = origin[1] = 0;
    }
    const float log2_unit = params.constants.log2_unit;
    const float shift[2] = {origin[0] * log2_unit, origin[1] * log2_unit};
    scores.for_each([&](float& score, int half, int) {
      score = fast_exp2(fmaf(score, log2_unit, -shift[half]));
      sum_[half] += score;
    });

    if (Config::kFeatured && params.inputs.seed) KeepBits<false, kColumns>(tile).drop(scores);
  }

  // Brings what was accumulated before the latest update to that update's maximum.
  template <int kHead>
  TE_DEVICE void rescale(Fragment<kHead>& out) const {
    if (!__any_sync(kAllLanes, correction_[0] != 1 || correction_[1] != 1)) return;
    out.for_each([&](float& value, int half, int) { value *= correction_[half]; });
  }

  template <int kHead>
  TE_DEVICE void store(const Params& params, const Work& work, const LaneRows& rows,
                       const Fragment<kHead>& out) const {
    using Element = typename Config::Element;
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = rows.index[half], head = rows.head[half];
      const bool stored = row < work.rows.real.end;
      const bool hole = Config::kFeatured && !work.rows.is_real<true>(row);
      const float scale = finish_row(params, work.rows, row, head, max_[half] * params.constants.unit,
                                     quad_sum(sum_[half]), stored && !hole && lane_column() == 0);
      if (stored && hole && lane_column() == 0) clear_statistics(params, work.rows, row, head);
      store_row<Element>(out, half,
                         {work.rows.row_of<Element>(params.outputs.out, row, head),
                          stored ? params.problem.head_v : 0, scale, hole || scale == 0});
    }
  }

  // Leaves one split's unnormalised result for merge_splits.
  template <int kHead>
  TE_DEVICE void store_part(const Params& params, const Work& work, const LaneRows& rows,
                            const Fragment<kHead>& out) const {
    const int splits = params.schedule.splits, width = params.problem.head_v;
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(sum_[half]);
      if (rows.index[half] >= work.rows.real.end) continue;
      const int64_t part =
          first_part(params, work.rows, rows.index[half], rows.head[half]) + work.part % splits;
      params.parts.max[part] = max_[half] * params.constants.unit;
      params.parts.sum[part] = sum;
      TE_UNROLL
      for (int offset = 0; offset < kHead; offset += 8) {
        if (offset >= width) break;
        *reinterpret_cast<float2*>(params.parts.out + part * width + offset + lane_column()) = {
            out.at(half, offset), out.at(half, offset + 1)};
      }
    }
  }

 private:
  // Gives the value to subtract from each row. A maximum moves only when it is passed by more than
  // the slack, so after the first tiles the output is seldom rescaled.
  template <int kColumns>
  TE_DEVICE void raise_max(const ScoreConstants& constants, Fragment<kColumns>& scores,
                           float (&origin)[2]) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float even = scores.at(half, 0), odd = scores.at(half, 1);
      TE_UNROLL
      for (int offset = 8; offset < kColumns; offset += 8) {
        even = fmaxf(even, scores.at(half, offset));
        odd = fmaxf(odd, scores.at(half, offset + 1));
      }
      const float tile_max = quad_max(fmaxf(even, odd));
      const bool raises = tile_max > max_[half] + constants.max_slack;
      correction_[half] = raises ? fast_exp2((max_[half] - tile_max) * constants.log2_unit) : 1;
      sum_[half] *= correction_[half];
      max_[half] = raises ? tile_max : max_[half];
      origin[half] = max_[half] == -kInfinity ? 0 : max_[half];
    }
  }

  float max_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {0, 0};  // this lane's share
  float correction_[2];
};

}  // namespace te_attn::flash
