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
  TE_DEVICE int column() const { return column_; }
  // Counting hidden ones, but not the current one.
  TE_DEVICE int tiles_left() const { return (column_ - begin_) / kColumns; }

  // These two speak of one group of the work's rows.
  TE_DEVICE bool is_hidden(int group) const {
    const Range& any = work_.reach[group].any;
    return (column_ >= any.end) | (column_ + kColumns <= any.begin);
  }
  TE_DEVICE bool needs_mask(int group = 0) const {
    const Range& all = work_.reach[group].all;
    return (column_ < all.begin) | (column_ + kColumns > all.end) |
           (skips() ? (partial_ & visible_ & -visible_) != 0 : has_mask());
  }

  TE_DEVICE void advance() {
    if (skips()) {
      visible_ &= visible_ - 1;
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

  TE_DEVICE void seek() {
    for (; !visible_ && unscanned_ >= begin_; unscanned_ -= 32 * kColumns) {
      const int column = unscanned_ - lane_index() * kColumns;
      const int state = column >= begin_ ? state_of_tile(column) : 0;
      visible_ = __ballot_sync(kAllLanes, state & PackedMask::kSomeVisible);
      partial_ = __ballot_sync(kAllLanes, state & PackedMask::kSomeHidden);
    }
    column_ = visible_ ? unscanned_ + (33 - __ffs(visible_)) * kColumns : -1;
  }

  TE_DEVICE int state_of_tile(int first_column) const {
    int state = 0;
    TE_UNROLL
    for (int down = 0; down < Config::kRows; down += PackedMask::kBlock) {
      TE_UNROLL
      for (int across = 0; across < kColumns; across += PackedMask::kBlock) {
        const int row = work_.row + down, column = first_column + across;
        const int query = Config::kTransposed ? column : row;
        const int key = Config::kTransposed ? row : column;
        state |= params_.mask.states[params_.mask.block_at(work_.batch, head_, query, key)];
      }
    }
    return state;
  }

  const Params& params_;
  const Work& work_;
  int head_, begin_, column_;
  int unscanned_;                       // the tile after the 32 tiles that the two words describe
  uint32_t visible_ = 0, partial_ = 0;  // the lowest bit of visible_ is the current tile
};

}  // namespace te_attn::flash
