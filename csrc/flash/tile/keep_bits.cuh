// A fragment's share of the dropout pattern.
#pragma once

#include "common/dropout.h"
#include "flash/tile/score_tile.cuh"

namespace te_attn::flash {

// A lane's first score, as the dropout pattern counts positions.
struct DropoutOrigin {
  DropoutPattern pattern;
  uint32_t row, column;
  bool is_aligned;  // with the pattern's cells; only a shard may not be
};

template <typename Config>
TE_DEVICE DropoutOrigin dropout_origin(const ScoreTile& tile) {
  const Params& params = tile.params;
  const Problem& problem = params.problem;
  const Work& work = tile.work;
  const uint32_t down = Config::kGeneral ? work.rows.position : 0;
  const uint32_t across = Config::kGeneral ? work.columns.position : 0;
  return {{work.seed, params.constants.keep_threshold,
           static_cast<uint32_t>(work.batch * problem.dropout_step + problem.batch_offset),
           static_cast<uint32_t>(tile.rows.head[0] * problem.dropout_step + problem.head_offset)},
          down + tile.rows.index[0],
          across + tile.column + lane_column(),
          (down | across) % 16 == 0};
}

template <typename Config, int kColumns>
class KeepBits {
 public:
  TE_DEVICE void draw(const ScoreTile& tile) {
    if (!Config::has(kDropout, tile.params.features)) return;
    const auto [pattern, row, column, is_aligned] = dropout_origin<Config>(tile);
    is_aligned ? draw_by_cell(pattern, row, column) : draw_by_score(pattern, row, column);
  }

  TE_DEVICE void pin() {
    TE_UNROLL
    for (uint32_t& word : words_) pin_register(word);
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

// The same for the forward, as bytes whose sign says whether to keep. Spread over 16 bits, they
// clear rounded probabilities two at a time.
template <typename Config, int kColumns>
class KeepSigns {
 public:
  TE_DEVICE void draw(const ScoreTile& tile) {
    if (!Config::has(kDropout, tile.params.features)) return;
    const auto [pattern, row, column, is_aligned] = dropout_origin<Config>(tile);
    is_aligned ? draw_by_cell(pattern, row, column) : draw_by_score(tile);
  }

  TE_DEVICE void pin() {
    TE_UNROLL
    for (auto& cell : signs_) pin_register(cell[0]), pin_register(cell[1]);
  }

  TE_DEVICE void drop(Operand<kColumns>& probs) const {
    TE_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      probs.step[i / 4][i % 4] &= spread_signs(signs_[i / 4][i % 2], i / 2 % 2);
    }
  }

 private:
  // As in KeepBits, even rows draw the first of two cells and odd rows the second.
  TE_DEVICE void draw_by_cell(const DropoutPattern& pattern, uint32_t row, uint32_t column) {
    const uint32_t odd = row % 2;
    TE_UNROLL
    for (int cell = 0; cell < kColumns / 16; cell += 2) {
      const RandomWords drawn =
          pattern.cell_signs(pattern.cell_of(row), pattern.cell_of(column + 16 * odd) + 4 * cell);
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint32_t even_row = drawn.word[2 * half], odd_row = drawn.word[2 * half + 1];
        const uint32_t received = __shfl_xor_sync(kAllLanes, odd ? even_row : odd_row, 4);
        signs_[cell][half] = odd ? received : even_row;
        if (cell + 1 < kColumns / 16) signs_[cell + 1][half] = odd ? odd_row : received;
      }
    }
  }

  TE_DEVICE void draw_by_score(const ScoreTile& tile) {
    KeepBits<Config, kColumns> bits;
    bits.draw(tile);
    TE_UNROLL
    for (int i = 0; i < kColumns / 8; ++i) {
      const int cell = i / 2, half = i % 2;
      signs_[cell][half] = 0;
      TE_UNROLL
      for (int slot = 0; slot < 4; ++slot) {
        if (bits.keeps(half, 16 * cell + slot / 2 * 8 + slot % 2))
          signs_[cell][half] |= 0x80u << 8 * slot;
      }
    }
  }

  uint32_t signs_[kColumns / 16][2];
};

}  // namespace te_attn::flash
