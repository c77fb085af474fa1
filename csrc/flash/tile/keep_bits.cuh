// A fragment's share of the dropout pattern.
#pragma once

#include "common/dropout.h"
#include "flash/tile/score_tile.cuh"

namespace te_attn::flash {

template <typename Config, int kColumns>
class KeepBits {
 public:
  TE_DEVICE void draw(const ScoreTile& tile) {
    const Params& params = tile.params;
    const Work& work = tile.work;
    const DropoutPattern pattern{
        work.seed, params.constants.keep_threshold,
        static_cast<uint32_t>(work.batch + params.problem.batch_offset),
        static_cast<uint32_t>(tile.rows.head[0] + params.problem.head_offset)};
    uint32_t row = tile.rows.index[0], column = tile.column + lane_column();
    if constexpr (Config::kGeneral) row += work.rows.position, column += work.columns.position;
    if (!Config::kGeneral || (work.rows.position | work.columns.position) % 16 == 0) {
      draw_by_cell(pattern, row, column);
    } else {
      draw_by_score(pattern, row, column);
    }
  }

  TE_DEVICE bool keeps(int half, int offset) const {
    return words_[offset / 32] & 1u << bit_of(half, offset);
  }
  TE_DEVICE void drop(Fragment<kColumns>& fragment) const {
    fragment.for_each([&](float& value, int half, int offset) {
      if (!keeps(half, offset)) value = 0;
    });
  }

 private:
  static constexpr bool kTransposed = Config::kTransposed;
  static constexpr int kWords = ceil_div(kColumns, 32);
  // How far apart a cell's rows and columns are in DropoutPattern::cell_bits.
  static constexpr int kRowStep = kTransposed ? 8 : 1, kColumnStep = kTransposed ? 1 : 8;

  // A word holds two cells, 16 columns apart, the second 4 bits above the first.
  TE_DEVICE static constexpr int bit_of(int half, int offset) {
    return 2 * half * kRowStep + (offset % 2 + offset / 8 % 2 * 2) * kColumnStep +
           offset / 16 % 2 * 4;
  }

  // Lanes 4 apart hold neighbouring rows of the same cells, so each draws one cell for both.
  TE_DEVICE void draw_by_cell(const DropoutPattern& pattern, uint32_t row, uint32_t column) {
    const uint32_t odd = row % 2, row_cell = pattern.cell_of(row);
    TE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const uint32_t column_cell = pattern.cell_of(column + 16 * odd) + 8 * word;
      const uint32_t cell = kTransposed ? pattern.cell_bits(column_cell, row_cell)
                                        : pattern.cell_bits(row_cell, column_cell);
      const uint32_t mine = cell << 4 * odd;
      words_[word] = (mine | __shfl_xor_sync(kAllLanes, mine, 4)) >> odd * kRowStep;
    }
  }

  // For a shard whose positions do not line up with the cells.
  TE_DEVICE void draw_by_score(const DropoutPattern& pattern, uint32_t row, uint32_t column) {
    TE_UNROLL
    for (int word = 0; word < kWords; ++word) words_[word] = 0;
    TE_NO_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      const int half = i / 2 % 2, offset = i / 4 * 8 + i % 2;
      const uint32_t down = row + 8 * half, across = column + offset;
      const uint32_t kept = kTransposed ? pattern.keeps(across, down) : pattern.keeps(down, across);
      TE_UNROLL
      for (int word = 0; word < kWords; ++word) {
        if (word == offset / 32) words_[word] |= kept << bit_of(half, offset);
      }
    }
  }

  uint32_t words_[kWords];
};

}  // namespace te_attn::flash
