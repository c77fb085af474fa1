#include "flash/cpu/score_gradients.h"

#include <algorithm>

namespace te_attn::flash_cpu {

float Backward::lse_residual(Lane lane) const {
  return call.outputs.lse_residual ? call.statistic(call.outputs.lse_residual, lane) : 0;
}

float Backward::load_delta(Lane lane, float* dout_row, float* out_row) const {
  call.load_query_row(dout, lane, 1, dout_row);
  const auto dout_times = [&](const Tensor& tensor) {
    call.load_query_row(tensor, lane, 1, out_row);
    return call.math.dot(dout_row, out_row, call.v_stride);
  };
  float delta = dout_times(call.outputs.out);
  if (call.outputs.out_residual) delta += dout_times(call.outputs.out_residual);
  return delta - (dlse ? call.statistic(dlse, lane) : 0);
}

BackwardTile::BackwardTile(const Call& call)
    : QueryTile(call),
      dout(call, call.v_stride),
      dq(0, call.qk_stride),
      out_row_(1, call.v_stride) {}

void BackwardTile::load(const Call& call, Lanes source, const Backward& backward) {
  QueryTile::load(call, source);
  dq.assign_zeros(count);
  for (int index = 0; index < count; ++index) {
    const Lane lane = lanes[index];
    const float lse = call.statistic(call.outputs.lse, lane);
    if (call.is_hole(lane) || lse == -kInfinity) {
      retire(index);
      std::fill_n(dout.rows[index], call.v_stride, 0.f);
      statistics.lse[index] = statistics.lse_residual[index] = statistics.delta[index] = 0;
    } else {
      statistics.lse[index] = lse;
      statistics.lse_residual[index] = backward.lse_residual(lane);
      statistics.delta[index] = backward.load_delta(lane, dout.rows[index], out_row_[0]);
    }
  }
  dout.prepare(call.math, count);
}

std::optional<ScoreGradients> Differentiator::of(const BackwardTile& tile, const KeyTile& key_tile,
                                                 Range keys) {
  const TileMath& math = call_.math;
  const std::optional<Scores> probs = scorer_.scores(tile, key_tile, keys);
  if (!probs) return std::nullopt;
  math.probabilities(*probs, tile.statistics);

  const Scores dscores{dscores_[0], probs->keys, probs->lanes};
  tile.dout.dot_with(math, key_tile.v(keys.begin), call_.problem.head_v, tile.strips(keys),
                     dscores);
  const float* const kept = scorer_.dropout_factors(tile, keys);
  if (kept) math.scale(dscores, kept);
  math.softmax_backward(dscores, probs->data, tile.statistics);
  if (kept) math.scale(*probs, kept);
  return ScoreGradients{*probs, dscores, scorer_.softcap_derivative()};
}

}  // namespace te_attn::flash_cpu
