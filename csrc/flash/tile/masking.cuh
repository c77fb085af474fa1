// Sets hidden scores to -inf. Every kind of mask becomes bits, 32 columns to a word.
#pragma once

#include "flash/tile/score_tile.cuh"

namespace te_attn::flash {

template <bool kTransposed>
TE_DEVICE uint32_t mask_word(const PackedMask& mask, int batch, int head, int row, int column) {
  const int64_t block = kTransposed ? mask.block_at(batch, head, column, row)
                                    : mask.block_at(batch, head, row, column);
  const uint64_t* rows = kTransposed ? mask.key_rows : mask.query_rows;
  const uint64_t* bits = rows + block * PackedMask::kBlock + (row & (PackedMask::kBlock - 1));
  // Both are read at once, though only a block that is partly visible has any bits.
  const uint32_t word = reinterpret_cast<const uint32_t*>(bits)[column >> 5 & 1];
  const uint8_t state = mask.states[block];
  return !(state & PackedMask::kSomeHidden) ? ~0u : state & PackedMask::kSomeVisible ? word : 0;
}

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
    if (!Config::has(kMasks, tile.params.features)) return;
    if (tile.column < work.columns.solid_from) {
      narrow(tile, [&](int, int column) { return work.columns.real_bits[column >> 5]; });
    }
    if (tile.params.mask) {
      narrow(tile, [&](int half, int column) {
        return mask_word<Config::kTransposed>(tile.params.mask, work.batch, tile.rows.head[half],
                                              tile.rows.index[half], column);
      });
    }
  }

  TE_DEVICE void hide_others(Fragment<kColumns>& scores) const {
    scores.for_each([&](float& score, int half, int offset) {
      if (!(words_[half][offset / 32] & 1u << offset % 32)) score = -kInfinity;
    });
  }

 private:
  static constexpr int kWords = ceil_div(kColumns, 32);

  template <typename BitsAt>
  TE_DEVICE void narrow(const ScoreTile& tile, BitsAt bits_at) {
    const int shift = lane_column() + (kColumns < 32 ? tile.column % 32 : 0);
    TE_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) {
      words_[i % 2][i / 2] &= bits_at(i % 2, tile.column + i / 2 * 32) >> shift;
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
