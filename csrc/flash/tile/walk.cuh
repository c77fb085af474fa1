// The column tiles of a work, less those that an arbitrary mask hides whole. Walking from right to
// left, a causal row meets its nearest keys first, and its maximum seldom rises later.
#pragma once

#include "flash/tile/config.cuh"
#include "flash/tile/work.cuh"

namespace te_attn::flash {

// A whole warp walks together. Loaders and consumers each take the same walk.
template <typename Config>
class TileWalk {
 public:
  TE_DEVICE TileWalk(const Params& params, const Work& work, int head)
      : params_(params),
        work_(work),
        head_(head),
        begin_(work.visited.begin),
        column_(begin_ + round_up(work.visited.end - begin_, kColumns) - kColumns),
        unscanned_(column_) {
    if (skips()) seek();
  }

  TE_DEVICE bool done() const { return column_ < begin_; }
  TE_DEVICE bool has_tile_from(int column) const { return column_ >= larger(column, begin_); }
  TE_DEVICE int column() const { return column_; }
  // At most, and not counting the current one.
  TE_DEVICE int tiles_left() const {
    if (!skips()) return (column_ - begin_) / kColumns;
    return __popc(visible_) - 1 + larger(unscanned_ + kColumns - begin_, 0) / kColumns;
  }

  // These two speak of one group of the work's rows.
  TE_DEVICE bool is_hidden(const Reach& reach) const {
    return (column_ >= reach.any.end) | (column_ + kColumns <= reach.any.begin);
  }
  TE_DEVICE bool needs_mask(const Reach& reach) const {
    return (column_ < reach.all.begin) | (column_ + kColumns > reach.all.end) |
           (skips() ? (partial_ & 1) != 0 : has_mask());
  }
  TE_DEVICE bool needs_mask() const { return needs_mask(work_.reach[0]); }

  TE_DEVICE void advance() {
    if (skips()) {
      visible_ &= ~1u;
      seek();
    } else {
      column_ -= kColumns;
    }
  }

  // Gives a work with nothing to see one fully masked tile, so that it needs no path of its own.
  TE_DEVICE TileWalk& at_least_one_tile() {
    if (!done()) return *this;
    if (work_.visited.empty()) begin_ = 0;
    column_ = begin_, unscanned_ = -1, visible_ = partial_ = 1;
    return *this;
  }

 private:
  static constexpr int kColumns = Config::kColumns;

  TE_DEVICE bool has_mask() const { return Config::kHoles && params_.mask; }
  TE_DEVICE bool skips() const { return has_mask() && !Config::kIsWhole; }

  // The union of a tile's blocks, and how many columns from its last one down are surely hidden.
  struct Survey {
    int state, hidden_columns;
  };

  // Each lane looks at one tile.
  TE_DEVICE void seek() {
    while (!visible_ && unscanned_ >= begin_) {
      column_ = unscanned_;
      const int column = column_ - lane_index() * kColumns;
      const Survey survey = column >= begin_ ? survey_tile(column) : Survey{};
      visible_ = __ballot_sync(kAllLanes, survey.state & MaskEntry::kSomeVisible);
      partial_ = __ballot_sync(kAllLanes, survey.state & MaskEntry::kSomeHidden);
      const int hidden_tiles = __shfl_sync(kAllLanes, survey.hidden_columns, 31) / kColumns;
      unscanned_ -= (31 + larger(hidden_tiles, 1)) * kColumns;
    }
    const int hidden_tiles = __ffs(visible_ | 1u << 31) - 1;
    column_ = visible_ ? column_ - hidden_tiles * kColumns : -1;
    visible_ >>= hidden_tiles, partial_ >>= hidden_tiles;
  }

  TE_DEVICE Survey survey_tile(int first_column) const {
    constexpr int kBlock = PackedMask::kBlock;
    int state = 0, run = kUnbounded;
    TE_UNROLL
    for (int down = 0; down < Config::kRows; down += kBlock) {
      TE_UNROLL
      for (int across = 0; across < kColumns; across += kBlock) {
        const int row = work_.row + down, column = first_column + across;
        const int query = Config::kTransposed ? column : row;
        const int key = Config::kTransposed ? row : column;
        const PackedMask& mask = params_.mask;
        const MaskEntry entry = mask.entry_of(mask.block_at(work_.batch, head_, query, key));
        state |= entry.state();
        if (across + kBlock >= kColumns) run = smaller(run, entry.hidden_run(Config::kTransposed));
      }
    }
    // A narrow tile may end inside its block.
    return {state, run * kBlock - larger(kBlock - kColumns, 0)};
  }

  const Params& params_;
  const Work& work_;
  int head_, begin_, column_;
  int unscanned_;  // the first tile that the two words do not describe, and that may be visible
  uint32_t visible_ = 0, partial_ = 0;  // bit 0 is the current tile
};

}  // namespace te_attn::flash
