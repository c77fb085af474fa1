// The scores of one tile, with every bias and mask applied. Both passes get them here.
#pragma once

#include <optional>

#include "flash/cpu/tiles.h"

namespace te_attn::flash_cpu {

class Scorer {
 public:
  explicit Scorer(const Call& call);

  // Hidden scores are -inf. Gives nothing if the mask tensor hides them all.
  std::optional<Scores> scores(const QueryTile& tile, const KeyTile& key_tile, Range keys);
  // Of the latest scores; null without a softcap.
  const float* softcap_derivative() const;
  // 0 for a dropped score and 1 / (1 - dropout) for a kept one; null without dropout.
  const float* dropout_factors(const QueryTile& tile, Range keys);

 private:
  enum class Hidden { kNone, kSome, kAll };

  const uint8_t* mask_row(Lane lane, Range keys) const;
  Hidden hidden_by_mask(const QueryTile& tile, Range keys) const;
  Hidden hidden_by_blocks(const QueryTile& tile, Range keys);
  void apply_mask(const QueryTile& tile, Range keys, Scores scores);
  void add_bias(const QueryTile& tile, Range keys, Scores scores);
  void hide_padding(int batch, Range keys, Scores scores) const;

  const Call& call_;
  Scratch scores_, derivative_, factors_;
  Scratch by_lane_, by_key_;  // a tile of the bias or the mask, as stored and transposed
  uint64_t visible_[kTile];   // each lane's keys under a block mask, from the first of the range
};

}  // namespace te_attn::flash_cpu
