// The column tiles of a work, from left to right, less those that an arbitrary mask hides whole.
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
        column_(work.visited.begin),
        end_(work.visited.end),
        scanned_(column_) {
    if (skips()) seek();
  }

  TE_DEVICE bool done() const { return column_ >= end_; }
  TE_DEVICE int column() const { return column_; }

  TE_DEVICE bool needs_mask() const {
    return (column_ < work_.unmasked.begin) | (column_ + kColumns > work_.unmasked.end) |
           (skips() && (partial_ & visible_ & -visible_));
  }

  TE_DEVICE void advance() {
    if (skips()) {
      visible_ &= visible_ - 1;
      seek();
    } else {
      column_ += kColumns;
    }
  }

  // Gives a work with nothing to see one fully masked tile, so that it needs no path of its own.
  TE_DEVICE TileWalk& at_least_one_tile() {
    if (done()) column_ = 0, end_ = scanned_ = 1, visible_ = partial_ = 1;
    return *this;
  }

 private:
  static constexpr int kColumns = Config::kColumns;

  TE_DEVICE bool skips() const { return Config::kFeatured && params_.mask; }

  TE_DEVICE void seek() {
    for (; !visible_ && scanned_ < end_; scanned_ += 32 * kColumns) {
      const int column = scanned_ + lane_index() * kColumns;
      const int state = column < end_ ? state_of_tile(column) : 0;
      visible_ = __ballot_sync(kAllLanes, state & PackedMask::kSomeVisible);
      partial_ = __ballot_sync(kAllLanes, state & PackedMask::kSomeHidden);
    }
    column_ = visible_ ? scanned_ - (33 - __ffs(visible_)) * kColumns : end_;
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
  int head_, column_, end_;
  int scanned_;                         // the end of the 32 tiles that the two words describe
  uint32_t visible_ = 0, partial_ = 0;  // the lowest bit of visible_ is the current tile
};

}  // namespace te_attn::flash
