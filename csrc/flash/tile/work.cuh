// From the number of a work to its sequence, head, rows and columns.
#pragma once

#include "flash/kernel.h"

namespace te_attn::flash {

TE_DEVICE float sink_of(const Params& params, int head) {
  return params.inputs.sink ? *params.inputs.sink.at<float>(head) : -kInfinity;
}

// One sequence's queries or keys.
struct Side : Span {
  int entry;       // index on the tensors' first axis
  int solid_from;  // rows before this may be padding
  const uint32_t* real_bits;

  template <bool kMayHaveHoles>
  TE_DEVICE bool is_real(int row) const {
    if (row >= real.end) return false;
    return !kMayHaveHoles || row >= solid_from || (real_bits[row / 32] >> row % 32 & 1);
  }
  template <typename Element>
  TE_DEVICE Element* row_of(const Tensor& tensor, int row, int head) const {
    return tensor.at<Element>(entry, start + row, head);
  }
  TE_DEVICE float* statistic_of(const Tensor& tensor, int row, int head) const {
    return tensor.at<float>(entry, head, start + row);
  }
};

TE_DEVICE Side side_of(const Extent& extent, const Rows& rows, const PaddingMap& padding,
                       int batch) {
  Side side{span_of(extent, rows, batch), extent.packed ? 0 : batch, 0, nullptr};
  if (padding.summaries) {
    const PaddingSummary summary = padding.summaries[batch];
    side.real = summary.real;
    side.solid_from = summary.solid_from;
    side.real_bits = padding.real_bits + int64_t{batch} * padding.words;
  }
  return side;
}

TE_DEVICE Side queries_of(const Params& params, int batch) {
  return side_of(params.problem.q, params.inputs.q_rows, params.q_padding, batch);
}

TE_DEVICE Side keys_of(const Params& params, int batch) {
  return side_of(params.problem.kv, params.inputs.kv_rows, params.kv_padding, batch);
}

struct Place {
  int batch;  // -1 past the last work
  int head, tile;
};

TE_DEVICE Place place_of(const Params& params, unsigned index) {
  const Schedule& schedule = params.schedule;
  if (index >= schedule.max_works) return {-1};
  unsigned tiles = schedule.tiles, section_heads = schedule.section_heads;
  unsigned all_heads = schedule.heads * params.problem.batch;
  int listed_batch = 0;
  if (schedule.list) {
    const ListedTile listed = schedule.list[index / schedule.heads];
    if (index / schedule.heads >= *schedule.listed) return {-1};
    listed_batch = listed.batch;
    tiles = listed.count, section_heads = listed.section_heads, all_heads = schedule.heads;
    index -= listed.first * schedule.heads;
  }
  const unsigned first_head = index / (section_heads * tiles) * section_heads;
  const unsigned heads_here = smaller(section_heads, all_heads - first_head);
  index -= first_head * tiles;
  const unsigned head = first_head + index % heads_here, rank = index / heads_here;
  const int tile = schedule.last_tile_first ? tiles - 1 - rank : rank;

  if (schedule.list) return {listed_batch, static_cast<int>(head), tile};
  const unsigned fastest = schedule.batch_fastest ? params.problem.batch : schedule.heads;
  const int minor = head % fastest, major = head / fastest;
  return schedule.batch_fastest ? Place{minor, major, tile} : Place{major, minor, tile};
}

struct Work {
  int batch;  // -1 past the last work
  int head;   // the first query head
  int kv_head;
  int part;  // which of the schedule's `heads` this is
  int row;   // the first
  Side rows, columns;
  Band band;
  int diagonal;     // column row + diagonal is at distance 0
  int scratch_row;  // of the sequence's first query
  Range visited;    // columns that some row sees, from the start of a tile
  Range unmasked;   // columns that every row sees, an arbitrary mask aside
  float sink;
  uint64_t seed;

  TE_DEVICE bool exists() const { return batch >= 0; }
};

// Narrows a range of columns to one of `splits` runs of whole tiles.
TE_DEVICE Range split_of(Range columns, int tile_columns, int split, int splits) {
  const int share = round_up(ceil_div(columns.end - columns.begin, splits), tile_columns);
  return columns.within({columns.begin + split * share, columns.begin + (split + 1) * share});
}

template <typename Config>
TE_DEVICE void describe_work(const Params& params, Place place, Work& work) {
  constexpr bool kTransposed = Config::kTransposed, kDecodes = Config::kPass == Pass::kDecode;
  work.batch = place.batch;
  if (place.batch < 0) return;
  const Schedule& schedule = params.schedule;
  const int packed_heads = kDecodes ? schedule.packed_heads : 1;
  const int head = kDecodes      ? place.head / schedule.splits * packed_heads
                   : kTransposed ? place.head * schedule.heads_per_work
                                 : place.head;
  const int row = place.tile * Config::kRows;
  work.head = head;
  work.kv_head = static_cast<unsigned>(head) / params.group;
  work.part = place.head;
  work.row = row;
  if (Config::kPass == Pass::kForward) work.sink = sink_of(params, head);
  if (Config::has(kDropout, params.features)) work.seed = *params.inputs.seed.at<uint64_t>(0);

  Side &rows = work.rows, &columns = work.columns;
  Side &queries = kTransposed ? columns : rows, &keys = kTransposed ? rows : columns;
  // A producer warp has few registers, so each side goes to memory before the next is read.
  queries = queries_of(params, place.batch);
  asm volatile("" ::: "memory");
  keys = keys_of(params, place.batch);
  asm volatile("" ::: "memory");
  work.scratch_row = QueryScratch::first_row(params.problem, place.batch, queries);

  const Sequence sequence{queries, keys};
  const Band band = kTransposed ? sequence.queries_of_keys(params.problem)
                                : sequence.keys_of_queries(params.problem);
  work.band = band;
  work.diagonal = (kTransposed ? -1 : 1) * sequence.diagonal(params.problem);

  const Range tile{row / packed_heads, ceil_div(row + Config::kRows, packed_heads)};
  const Range real = tile.within(rows.real);
  Range visited = band.seen_by_any(real), unmasked = band.seen_by_all(real);
  if (real.empty() || visited.empty()) visited = unmasked = {0, 0};
  visited.begin -= static_cast<unsigned>(visited.begin) % Config::kColumns;
  if constexpr (kDecodes) {
    visited = split_of(visited, Config::kColumns, place.head % schedule.splits, schedule.splits);
  }
  unmasked.begin = larger(unmasked.begin, columns.solid_from);
  // Elsewhere a row that is not real spoils only itself, but dq sums over the rows.
  if (Config::kSumsDq && (tile.begin < rows.solid_from || tile.end > rows.real.end)) {
    unmasked = {0, 0};
  }
  work.visited = visited;
  work.unmasked = unmasked;
}

// The two rows that a lane holds, with their query heads and those heads' ALiBi slopes.
struct LaneRows {
  int index[2], head[2];
  float slope[2];
};

template <typename Config>
TE_DEVICE LaneRows lane_rows(const Params& params, const Work& work, int row_in_tile, int head) {
  const int first = work.row + row_in_tile, second = first + 8;
  LaneRows rows{{first, second}, {head, head}};
  if constexpr (Config::kPass == Pass::kDecode) {
    const int packed = params.schedule.packed_heads;
    rows = {{first / packed, second / packed}, {head + first % packed, head + second % packed}};
  }
  if (Config::has(kAlibi, params.features)) {
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows.slope[half] = *params.inputs.slopes.at<float>(work.batch, rows.head[half]);
    }
  }
  return rows;
}

}  // namespace te_attn::flash
