// From the number of a work to its sequence, head, rows and columns.
#pragma once

#include "flash/params.h"
#include "flash/pass.h"
#include "flash/tile/mask_order.cuh"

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

TE_DEVICE Side side_of(const Params& params, int batch, bool keys) {
  const Extent& extent = keys ? params.problem.kv : params.problem.q;
  const Rows& rows = keys ? params.inputs.kv_rows : params.inputs.q_rows;
  const PaddingMap& padding = keys ? params.kv_padding : params.q_padding;
  Side side{span_of(extent, rows, batch), extent.packed ? 0 : batch, 0, nullptr};
  if (padding.summaries) {
    const PaddingSummary summary = padding.summaries[batch];
    side.real = summary.real;
    side.solid_from = summary.solid_from;
    side.real_bits = padding.real_bits + int64_t{batch} * padding.words;
  }
  return side;
}

TE_DEVICE Side queries_of(const Params& params, int batch) { return side_of(params, batch, false); }

struct Place {
  int batch;  // -1 past the last work
  int head, tile;
};

template <bool kMayHaveMask = false>
TE_DEVICE Place place_of(const Params& params, unsigned index) {
  const Schedule& schedule = params.schedule;
  if (index >= schedule.max_works) return {-1};
  if (kMayHaveMask && schedule.order) {
    const RankedTile ranked = ranked_tile(params, index);
    return {ranked.batch, ranked.head, ranked.tile};
  }
  const auto tile_of = [&](int rank, int tiles) {
    return schedule.last_tile_first ? tiles - 1 - rank : rank;
  };
  if (schedule.list) {
    const int position = schedule.heads.quotient(index);
    const ListedTile listed = schedule.list[position];
    if (position >= *schedule.listed) return {-1};
    index -= listed.first * schedule.heads;
    if (listed.section_heads >= schedule.heads) {  // as in every short sequence
      return {listed.batch, schedule.heads.remainder(index),
              tile_of(position - listed.first, listed.count)};
    }
    const unsigned first_heads = (schedule.heads - 1u) % listed.section_heads + 1;
    const bool is_first = index < first_heads * listed.count;
    const unsigned heads = is_first ? first_heads : listed.section_heads;
    const unsigned first_head =
        is_first ? 0 : first_heads + (index / listed.count - first_heads) / heads * heads;
    index -= first_head * listed.count;
    return {listed.batch, static_cast<int>(first_head + index % heads),
            tile_of(index / heads, listed.count)};
  }
  const unsigned first_works = schedule.first_section_heads * schedule.tiles;
  const bool is_first = index < first_works;
  const Divisor heads = is_first ? schedule.first_section_heads : schedule.section_heads;
  const int first_head = is_first
                             ? 0
                             : schedule.first_section_heads +
                                   schedule.section_works.quotient(index - first_works) * heads;
  index -= first_head * schedule.tiles;
  const int head = first_head + heads.remainder(index);
  const int tile = tile_of(heads.quotient(index), schedule.tiles);
  const int major = schedule.fastest_axis.quotient(head),
            minor = schedule.fastest_axis.remainder(head);
  return schedule.batch_fastest ? Place{minor, major, tile} : Place{major, minor, tile};
}

// What some of a work's rows see, an arbitrary mask aside.
struct alignas(16) Reach {
  Range any, all;  // the columns that one of them sees, and those that each of them sees
};

struct Work {
  static constexpr int kMaxGroups = 4;

  int batch;  // -1 past the last work
  int head;   // the first query head
  int kv_head;
  int part;      // which of the schedule's `heads` this is
  int row;       // the first
  int diagonal;  // column row + diagonal is at distance 0
  float sink;
  int64_t scratch_row;  // of the sequence's first query
  Side rows, columns;
  Band band;
  Range seen;     // the columns that some row sees
  Range visited;  // those that this work covers, from the start of a tile
  uint64_t seed;
  Reach reach[kMaxGroups];               // of each group of rows that is computed apart
  float product_descale, value_descale;  // of e4m3 inputs

  TE_DEVICE bool exists() const { return batch >= 0; }
};

// Narrows a range of columns to one of `splits` runs of whole tiles.
TE_DEVICE Range split_of(Range columns, int tile_columns, int split, const Divisor& splits) {
  const int share =
      round_up(splits.quotient(columns.end - columns.begin + splits - 1), tile_columns);
  return columns.within({columns.begin + split * share, columns.begin + (split + 1) * share});
}

// A work is described in four steps, each from what the ones before left in it. Its sides come
// second: a scheduler reads them on two lanes at once.
template <typename Config>
TE_DEVICE void describe_place(const Params& params, Place place, Work& work) {
  work.batch = place.batch;
  if (place.batch < 0) return;
  const Schedule& schedule = params.schedule;
  int head = place.head;
  if constexpr (Config::kSplitsColumns) {
    head = schedule.splits.quotient(head) *
           (Config::kTransposed ? schedule.heads_per_work : int{schedule.packed_heads});
  } else if constexpr (Config::kIsWhole) {
    head *= params.group;
  }
  work.head = head;
  work.kv_head = params.group.quotient(head);
  work.part = place.head;
  work.row = place.tile * Config::kRows;
  if (Config::kPass == Pass::kForward) work.sink = sink_of(params, head);
  if constexpr (Config::kWidensValues) {
    const auto value_of = [&](const Tensor& descale) {
      return descale ? *descale.at<float>(place.batch, work.kv_head) : 1;
    };
    const Inputs& inputs = params.inputs;
    work.product_descale = value_of(inputs.q_descale) * value_of(inputs.k_descale);
    work.value_descale = value_of(inputs.v_descale);
  }
  if (Config::has(kDropout, params.features)) work.seed = *params.inputs.seed.at<uint64_t>(0);
}

// Of `count` of the work's rows, from `first` on.
template <typename Config>
TE_DEVICE Reach reach_of(const Params& params, const Work& work, int first, int count) {
  Range rows{work.row + first, work.row + first + count};
  if constexpr (Config::kPass == Pass::kDecode) {
    const Divisor& packed = params.schedule.packed_heads;
    rows = {packed.quotient(rows.begin), packed.quotient(rows.end - 1) + 1};
  }
  const Range real = rows.within(work.rows.real);
  Reach reach{work.band.seen_by_any(real), work.band.seen_by_all(real)};
  if (real.empty() || reach.any.empty()) return {};
  reach.all.begin = larger(reach.all.begin, work.columns.solid_from);
  // Elsewhere a row that is not real spoils only itself, but dq sums over the rows.
  if (Config::kAlsoMakesDq &&
      (rows.begin < work.rows.solid_from || rows.end > work.rows.real.end)) {
    reach.all = {0, 0};
  }
  return reach;
}

// Under a causal mask the last row tile sees the most columns, so it is the worst one to leave
// partly empty. Its idle groups go to the first tile instead, whose rows end early.
template <typename Config>
TE_DEVICE void move_idle_groups_to_first_tile(Work& work) {
  constexpr int kGroupRows = Config::kRows / Config::kGroups;
  int& end = work.rows.real.end;
  const int idle_rows = (round_up(end, Config::kRows) - end) / kGroupRows * kGroupRows;
  if (work.row == 0) {
    end = smaller(end, Config::kRows - idle_rows);
  } else {
    work.row -= idle_rows;
  }
}

template <typename Config>
TE_DEVICE void describe_columns(const Params& params, Work& work) {
  constexpr bool kTransposed = Config::kTransposed;
  const Problem& problem = params.problem;
  const Sequence sequence{kTransposed ? work.columns : work.rows,
                          kTransposed ? work.rows : work.columns};
  if constexpr (!is_forward(Config::kPass)) {
    work.scratch_row = params.queries.rows.first_of(problem.q, work.batch, sequence.q.start);
  }
  work.band = kTransposed ? sequence.queries_of_keys(problem) : sequence.keys_of_queries(problem);
  work.diagonal = (kTransposed ? -1 : 1) * sequence.diagonal(problem);
  if constexpr (Config::kGroups > 1 && Config::kRows > Config::kColumns &&
                !Config::kSplitsColumns) {
    if (problem.window_right < kUnbounded && !(Config::kHoles && params.mask)) {
      move_idle_groups_to_first_tile<Config>(work);
    }
  }

  work.seen = reach_of<Config>(params, work, 0, Config::kRows).any;
  // A whole backward must write dq even for queries that see nothing.
  Range visited = Config::kIsWhole ? Range{0, problem.q.rows} : work.seen;
  visited.begin -= static_cast<unsigned>(visited.begin) % Config::kColumns;
  if (const Divisor& splits = params.schedule.splits; Config::kSplitsColumns && splits > 1) {
    visited = split_of(visited, Config::kColumns, splits.remainder(work.part), splits);
  }
  work.visited = visited;
}

template <typename Config>
TE_DEVICE void describe_group(const Params& params, Work& work, int group) {
  constexpr int kCount = Config::kRows / Config::kGroups;
  const bool is_empty_split = Config::kPass == Pass::kDecode && work.visited.empty();
  work.reach[group] =
      is_empty_split ? Reach{} : reach_of<Config>(params, work, group * kCount, kCount);
}

template <typename Config>
TE_DEVICE void describe_work(const Params& params, Place place, Work& work) {
  describe_place<Config>(params, place, work);
  if (!work.exists()) return;
  work.rows = side_of(params, work.batch, Config::kTransposed);
  work.columns = side_of(params, work.batch, !Config::kTransposed);
  describe_columns<Config>(params, work);
  describe_group<Config>(params, work, 0);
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
    const Divisor& packed = params.schedule.packed_heads;
    rows = {{packed.quotient(first), packed.quotient(second)},
            {head + packed.remainder(first), head + packed.remainder(second)}};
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
