// Tiles of queries and of keys, converted to float, and the walk over the pairs that meet.
#pragma once

#include <deque>
#include <vector>

#include "flash/cpu/call.h"

namespace te_attn::flash_cpu {

// A matrix of floats that starts as zeros and is aligned to cache lines.
class Scratch {
 public:
  Scratch(int rows, int stride) : stride_(stride) { assign_zeros(rows); }

  void assign_zeros(int rows) { lines_.assign(size_t{1} * rows * stride_ / kWidestVector, {}); }
  int stride() const { return stride_; }
  float* operator[](int64_t row) { return reinterpret_cast<float*>(lines_.data()) + row * stride_; }
  const float* operator[](int64_t row) const { return const_cast<Scratch&>(*this)[row]; }

 private:
  struct alignas(64) Line {
    float values[kWidestVector];
  };
  int stride_;
  std::vector<Line> lines_;
};

// A rectangle within a tile of scores.
struct Strip {
  Range lanes, keys;
};

// What the matrix products must cover of a tile: all of it, or a strip for each half of its lanes.
// On a causal diagonal or a window's edge, the halves leave out a quarter that no lane sees.
class Strips {
 public:
  static constexpr int kHalf = kTile / 2;

  void add(Strip strip) {
    if (!strip.keys.empty()) strips_[count_++] = strip;
  }
  const Strip* begin() const { return strips_; }
  const Strip* end() const { return strips_ + count_; }
  bool cover(Scores scores) const { return count_ == 1 && size_of(strips_->lanes) == scores.lanes; }

 private:
  Strip strips_[2];
  int count_ = 0;
};

// A vector for each lane of a tile: its query, or the gradient of its output.
class LaneVectors {
 public:
  LaneVectors(const Call& call, int stride)
      : rows(kTile, stride),
        thin_lanes_(call.problem.batch_invariant ? 0 : kThinLanes),
        columns_(0, kTile) {}

  Scratch rows;

  // Call this once `rows` is filled.
  void prepare(const TileMath& math, int lanes);
  // result[key][lane] = keys[key] . rows[lane] within the strips, and 0 outside them.
  void dot_with(const TileMath& math, const float* keys, int depth, const Strips& strips,
                Scores result) const;

 private:
  // Up to here, plain dot products beat a padded product. But they add in another order.
  static constexpr int kThinLanes = 4;
  int thin_lanes_;
  Scratch columns_;
  bool has_columns_ = false;
};

struct QueryTile {
  explicit QueryTile(const Call& call) : queries(call, call.qk_stride) {}
  void load(const Call& call, Lanes lanes);
  // Makes a lane see no key, and clears its query.
  void retire(int lane);
  Strips strips(Range keys) const;

  int count = 0;
  Lane lanes[kTile] = {};
  int first_key[kTile] = {}, end_key[kTile] = {};
  Range seen_by_any{}, seen_by_all{}, seen_by_half[2] = {};
  LaneVectors queries;  // scaled

  int centre[kTile] = {};  // the key at distance 0
  float slope[kTile] = {};
  LaneDropout dropout{};
};

class KeyTile {
 public:
  explicit KeyTile(const Call& call) : k_(kTile, call.qk_stride), v_(kTile, call.v_stride) {}
  void load(const Call& call, int batch, int kv_head, Range keys);

  const float* k(int key) const { return k_[key - first_]; }
  const float* v(int key) const { return v_[key - first_]; }

 private:
  int first_ = 0;
  Scratch k_, v_;
};

// result[lane] += sum over keys of weights[key][lane] * rows[key], after an optional rescale.
void add_over_keys(const TileMath& math, Scores weights, const Strips& strips, const float* rows,
                   int width, Scratch& result, const float* rescale = nullptr);
// result[key] += sum over lanes of weights[key][lane] * rows[lane]
void add_over_lanes(const TileMath& math, Scores weights, const Strips& strips, const Scratch& rows,
                    int width, float* result);

// The tiles of up to kBlockLanes lanes. Tile extends QueryTile with what a pass keeps per lane.
template <typename Tile>
class QueryBlock {
 public:
  explicit QueryBlock(const Call& call) : call_(call), keys_(call) {}

  template <typename... Arguments>
  void load(Lanes lanes, const Arguments&... arguments) {
    batch_ = lanes.batch;
    kv_head_ = lanes.heads.begin / call_.group();
    count_ = 0;
    for (int64_t lane = lanes.begin; lane < lanes.end; lane += kTile) {
      if (count_ == tiles_.size()) tiles_.emplace_back(call_);
      tiles_[count_++].load(call_, lanes.part(lane, kTile), arguments...);
    }
  }

  auto begin() { return tiles_.begin(); }
  auto end() { return tiles_.begin() + count_; }

  // Calls visit(query tile, key tile, keys) for the keys within `limit` that each tile may see.
  // Key tiles are counted from the sequence's first real key, so no sum's order depends on padding
  // or on how work was divided.
  template <typename Visit>
  void walk(Range limit, Visit visit) {
    Range seen{limit.end, limit.begin};
    for (const Tile& tile : *this) seen = spanning(seen, tile.seen_by_any.within(limit));
    if (seen.empty()) return;
    const int skipped = (seen.begin - call_.sequences[batch_].kv.real.begin) % kTile;
    for (int first = seen.begin - skipped; first < seen.end; first += kTile) {
      const Range held = seen.within({first, first + kTile});
      keys_.load(call_, batch_, kv_head_, held);
      for (Tile& tile : *this) {
        const Range keys = held.within(tile.seen_by_any);
        if (!keys.empty()) visit(tile, keys_, keys);
      }
    }
  }

 private:
  const Call& call_;
  std::deque<Tile> tiles_;
  size_t count_ = 0;
  int batch_ = 0, kv_head_ = 0;
  KeyTile keys_;
};

}  // namespace te_attn::flash_cpu
