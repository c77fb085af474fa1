// A whole block's copies from global to shared memory.
#pragma once

#include "flash/tile/async_copy.cuh"
#include "flash/tile/pages.cuh"
#include "flash/tile/score_gradient.cuh"

namespace te_attn::flash::sm80 {

// Waits for the whole block's copies. The barrier also ends every warp's earlier reads.
TE_DEVICE void await_copies() {
  await_own_copies();
  __syncthreads();
}

// Fills kCount rows of a tile, from `first` on, with rows that all exist and are as wide as it.
template <typename Config, int kCount, typename Tile, typename Element>
TE_DEVICE void copy_whole_rows(Tile& tile, int first, const Element* source, int64_t stride) {
  constexpr int kStep = Config::kThreads / 8;
  static_assert(Tile::kSlabs == 1 || Tile::kColumns % kSlabColumns == 0);
  const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
  if ((kCount < kStep && row >= kCount) || column >= Tile::kColumns) return;
  source += row * stride + column;
  TE_UNROLL
  for (int down = first; down < first + kCount; down += kStep, source += kStep * stride) {
    const uint32_t target =
        tile.address() + Tile::offset_of(row + down % 8, column) + down / 8 * 8 * kSlabRowBytes;
    TE_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      copy_chunk(target + slab * Tile::kSlabBytes, source + slab * kSlabColumns);
    }
  }
}

// One head of one sequence in q, k, v or dout. Rows that are not real arrive as zeros.
template <typename Config>
class RowSource {
  using Element = typename Config::Element;

 public:
  TE_DEVICE RowSource(const Tensor& tensor, const Side& side, int head, int width)
      : side_(side),
        origin_(side.row_of<Element>(tensor, 0, head)),
        stride_(tensor.stride[1]),
        width_(width) {}

  template <typename Tile>
  TE_DEVICE void copy_to(Tile& tile, int first_row) const {
    const bool solid = !Config::kHoles || first_row >= side_.solid_from;
    if (solid && first_row + Tile::kRows <= side_.real.end && width_ == Tile::kColumns) {
      copy_whole_rows<Config, Tile::kRows>(tile, 0, origin_ + first_row * stride_, stride_);
      return;
    }
    gather_rows<Config::kThreads>(tile, width_, origin_ + first_row * stride_, [&](int row) {
      row += first_row;
      return side_.is_real<Config::kHoles>(row) ? origin_ + row * stride_ : nullptr;
    });
  }

 private:
  const Side& side_;
  const Element* origin_;
  int64_t stride_;
  int width_;
};

template <typename Config>
TE_DEVICE void copy_statistics(PlainStatistics<Config>& target, const Params& params,
                               const Work& work, int head, int first_query) {
  const int offset = 4 * threadIdx.x;
  if (offset >= target.kQueries) return;
  const Side& queries = Config::kTransposed ? work.columns : work.rows;
  const bool exists = first_query + offset < queries.real.end;
  const int64_t index = exists ? scratch_index(params, work, head, first_query + offset) : 0;
  copy_chunk(shared_address(target.shifts + offset), params.queries.shift + index, exists);
  copy_chunk(shared_address(target.deltas + offset), params.queries.delta + index, exists);
  if (target.kHoldsBases) {
    copy_chunk(shared_address(target.bases + offset), params.queries.base + index, exists);
  }
}

template <typename Config, typename Tile>
TE_DEVICE void copy_operand(Tile& tile, const Tensor& tensor, const Side& side, int head, int row) {
  RowSource<Config>(tensor, side, head, tensor.size[3]).copy_to(tile, row);
}

// Copies keys or values from a paged cache. A page that no query sees may hold anything.
template <typename Config, typename Tile>
TE_DEVICE void copy_from_pages(Tile& tile, const Tensor& cache, const Params& params,
                               const Work& work, int first_row) {
  using Element = typename Config::Element;
  const auto find = [&](int row) {
    return page_holding(params, work, row).row_of<Element>(cache, row, work.kv_head);
  };
  // Most pages are made of runs of this many rows, so one lane can find each run.
  constexpr int kRun = 16, kRuns = Tile::kRows / kRun;
  if (params.page_size % kRun == 0 && cache.size[3] == Tile::kColumns &&
      first_row >= larger(work.seen.begin, work.columns.solid_from) &&
      first_row + Tile::kRows <= work.seen.end) {
    const auto found = reinterpret_cast<uintptr_t>(find(first_row + lane_index() % kRuns * kRun));
    TE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const auto* source = reinterpret_cast<const Element*>(__shfl_sync(kAllLanes, found, run));
      copy_whole_rows<Config, kRun>(tile, run * kRun, source, cache.stride[1]);
    }
    return;
  }
  gather_rows<Config::kThreads>(tile, cache.size[3], cache.data, [&](int row) {
    row += first_row;
    return work.seen.contains(row) && work.columns.is_real<true>(row) ? find(row) : nullptr;
  });
}

}  // namespace te_attn::flash::sm80
