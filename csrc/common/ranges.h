// Causality, windows, padding and packing, all reduced to "this row sees that range".
#pragma once

#include "common/arguments.h"

namespace te_attn {

// The half-open range [begin, end); empty if end <= begin.
struct Range {
  int begin, end;

  TE_HOST_DEVICE bool empty() const { return end <= begin; }
  TE_HOST_DEVICE bool contains(int index) const { return begin <= index && index < end; }
  TE_HOST_DEVICE Range within(Range other) const {
    return {larger(begin, other.begin), smaller(end, other.end)};
  }
};

// One sequence's rows on one side.
struct Span {
  int start;     // storage row of index 0: nonzero only in a packed buffer
  Range real;    // from the first real row to the last; a padding mask may leave holes inside
  int position;  // of index 0 in the whole sequence, of which this may be a shard
};

// The span given by lengths, clamped to the storage. A padding mask narrows `real` further.
TE_HOST_DEVICE Span span_of(const Extent& extent, const Rows& rows, int batch) {
  int start = 0, capacity = extent.rows;
  if (extent.packed) {
    const int* starts = rows.starts ? rows.starts : rows.cu_seqlens;
    start = clamped(starts[batch], 0, extent.rows);
    capacity = clamped(starts[batch + 1], start, extent.rows) - start;
  }
  int64_t length = capacity;
  if (rows.cu_seqlens) length = int64_t{rows.cu_seqlens[batch + 1]} - rows.cu_seqlens[batch];
  return {start,
          {0, static_cast<int>(clamped<int64_t>(length, 0, capacity))},
          rows.offsets ? clamped(rows.offsets[batch], 0, kUnbounded / 2) : 0};
}

// Row i sees the columns from i + low to i + high that lie in `columns`.
struct Band {
  Range columns;
  int low, high;

  TE_HOST_DEVICE Range seen_by(int row) const {
    return columns.within({row + low, row + high + 1});
  }
  TE_HOST_DEVICE Range seen_by_any(Range rows) const {
    return columns.within({rows.begin + low, rows.end + high});
  }
  TE_HOST_DEVICE Range seen_by_all(Range rows) const {
    return columns.within({rows.end - 1 + low, rows.begin + high + 1});
  }
};

struct Sequence {
  Span q, kv;

  // Key i + diagonal is at distance 0 from query i.
  TE_HOST_DEVICE int diagonal(const Problem& problem) const {
    return q.position - kv.position + (problem.bottom_right ? kv.real.end - q.real.end : 0);
  }
  TE_HOST_DEVICE Band keys_of_queries(const Problem& problem) const {
    const int centre = diagonal(problem);
    return {kv.real, centre - problem.window_left, centre + problem.window_right};
  }
  TE_HOST_DEVICE Band queries_of_keys(const Problem& problem) const {
    const int centre = -diagonal(problem);
    return {q.real, centre - problem.window_right, centre + problem.window_left};
  }
};

}  // namespace te_attn
