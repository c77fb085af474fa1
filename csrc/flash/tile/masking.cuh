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
  return reinterpret_cast<const uint32_t*>(bits)[column >> 5 & 1];
}

template <typename Config, int kColumns>
TE_DEVICE void hide_scores(const ScoreTile& tile, Fragment<kColumns>& scores) {
  constexpr int kWords = ceil_div(kColumns, 32);
  const Work& work = tile.work;
  const int shift = kColumns < 32 ? tile.column % 32 : 0;

  uint32_t visible[2][kWords];
  const auto narrow = [&](auto bits_at) {
    TE_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) {
      visible[i % 2][i / 2] &= bits_at(i % 2, tile.column + i / 2 * 32) >> (shift + lane_column());
    }
  };

  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    Range seen = work.band.seen_by(tile.rows.index[half]);
    if (Config::kSumsDq && !work.rows.is_real<Config::kFeatured>(tile.rows.index[half])) {
      seen = {0, 0};
    }
    TE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const int first = tile.column + 32 * word + lane_column();
      visible[half][word] = low_bits(seen.end - first) & ~low_bits(seen.begin - first);
    }
  }
  if constexpr (Config::kFeatured) {
    if (tile.column < work.columns.solid_from) {
      narrow([&](int, int column) { return work.columns.real_bits[column >> 5]; });
    }
    if (tile.params.mask) {
      narrow([&](int half, int column) {
        return mask_word<Config::kTransposed>(tile.params.mask, work.batch, tile.rows.head[half],
                                              tile.rows.index[half], column);
      });
    }
  }
  scores.for_each([&](float& score, int half, int offset) {
    if (!(visible[half][offset / 32] & 1u << offset % 32)) score = -kInfinity;
  });
}

}  // namespace te_attn::flash
