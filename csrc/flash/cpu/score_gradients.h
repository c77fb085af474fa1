// What every backward task starts from: a tile's probabilities and the gradient of its scores.
#pragma once

#include "flash/cpu/scorer.h"

namespace te_attn::flash_cpu {

struct Backward {
  const Call& call;
  const Tensor& dout;
  const Tensor& dlse;
  const Gradients& gradients;

  float lse_residual(Lane lane) const;
  // Loads the lane's row of dout, and gives dout . out - dlse. `out_row` is scratch.
  float load_delta(Lane lane, float* dout_row, float* out_row) const;
};

struct BackwardTile : QueryTile {
  explicit BackwardTile(const Call& call);
  void load(const Call& call, Lanes source, const Backward& backward);

  LaneVectors dout;
  LaneStatistics statistics{};
  Scratch dq;  // not yet scaled

 private:
  Scratch out_row_;
};

struct ScoreGradients {
  Scores probs;                     // after dropout
  Scores dscores;                   // after the softcap, where the bias joins
  const float* softcap_derivative;  // or null
};

class Differentiator {
 public:
  explicit Differentiator(const Call& call) : call_(call), scorer_(call), dscores_(kTile, kTile) {}

  // Gives nothing if the mask tensor hides the whole tile.
  std::optional<ScoreGradients> of(const BackwardTile& tile, const KeyTile& key_tile, Range keys);

 private:
  const Call& call_;
  Scorer scorer_;
  Scratch dscores_;
};

void write_bias_gradient(const Backward& backward);
void write_sink_gradient(const Backward& backward);

}  // namespace te_attn::flash_cpu
