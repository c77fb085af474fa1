// Sets hidden scores to -inf. Every kind of mask becomes bits, 32 columns to a word.
#pragma once

#include "flash/tile/score_tile.cuh"

namespace te_attn::flash {

template <typename Config, int kColumns>
class VisibleBits {
 public:
  TE_DEVICE void find(const ScoreTile& tile) {
    const Work& work = tile.work;
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      Range seen = work.band.seen_by(tile.rows.index[half]);
      if (Config::kAlsoMakesDq && !work.rows.is_real<Config::kHoles>(tile.rows.index[half])) {
        seen = {0, 0};
      }
      TE_UNROLL
      for (int word = 0; word < kWords; ++word) {
        const int first = tile.column + 32 * word + lane_column();
        words_[half][word] = low_bits(seen.end - first) & ~low_bits(seen.begin - first);
      }
    }
    if constexpr (Config::kHoles) {
      if (!Config::has(kMasks, tile.params.features)) return;
      if (tile.column < work.columns.solid_from) narrow_by_padding(tile);
      if (tile.params.mask) narrow_by_mask(tile);
    }
  }

  TE_DEVICE void hide_others(Fragment<kColumns>& scores) const {
    scores.for_each([&](float& score, int half, int offset) {
      if (!(words_[half][offset / 32] & 1u << offset % 32)) score = -kInfinity;
    });
  }

 private:
  static constexpr int kWords = ceil_div(kColumns, 32);

  TE_DEVICE void narrow_by_padding(const ScoreTile& tile) {
    const int shift = lane_column() + (kColumns < 32 ? tile.column % 32 : 0);
    TE_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) {
      words_[i % 2][i / 2] &= tile.work.columns.real_bits[(tile.column >> 5) + i / 2] >> shift;
    }
  }

  // Under a mask, a lane's two rows have one head, and so lie in the same blocks.
  TE_DEVICE void narrow_by_mask(const ScoreTile& tile) {
    constexpr int kBlock = PackedMask::kBlock;
    const PackedMask& mask = tile.params.mask;
    const int row = tile.rows.index[0];
    TE_UNROLL
    for (int first = 0; first < kColumns; first += kBlock) {
      const int column = tile.column + first;
      const int64_t block =
          mask.block_at(tile.work.batch, tile.rows.head[0], Config::kTransposed ? column : row,
                        Config::kTransposed ? row : column);
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        uint64_t bits = mask.visible_in(block, tile.rows.index[half], Config::kTransposed);
        bits >>= lane_column() + (kColumns < kBlock ? tile.column % kBlock : 0);
        words_[half][first / 32] &= bits;
        if constexpr (kColumns >= kBlock) words_[half][first / 32 + 1] &= bits >> 32;
      }
    }
  }

  uint32_t words_[2][kWords];
};

struct HideNothing {
  template <int kColumns>
  TE_DEVICE void operator()(Fragment<kColumns>&) const {}
};

// Calls body(hide), where hide(scores) applies the tile's mask if it needs one. With kTwice the
// body is compiled for either case, so that no branch stands between its steps.
template <typename Config, int kColumns, bool kTwice, typename Body>
TE_DEVICE void with_mask(const ScoreTile& tile, Body body) {
  VisibleBits<Config, kColumns> visible;
  if constexpr (!kTwice) {
    body([&](Fragment<kColumns>& scores) {
      if (tile.needs_mask) visible.find(tile), visible.hide_others(scores);
    });
  } else if (tile.needs_mask) {
    visible.find(tile);
    body([&](Fragment<kColumns>& scores) { visible.hide_others(scores); });
  } else {
    body(HideNothing{});
  }
}

}  // namespace te_attn::flash
