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
      copy_whole(tile, first_row);
      return;
    }
    gather_rows<Config::kThreads>(tile, width_, origin_ + first_row * stride_, [&](int row) {
      row += first_row;
      return side_.is_real<Config::kHoles>(row) ? origin_ + row * stride_ : nullptr;
    });
  }

 private:
  template <typename Tile>
  TE_DEVICE void copy_whole(Tile& tile, int first_row) const {
    constexpr int kStep = Config::kThreads / 8;
    static_assert(Tile::kSlabs == 1 || Tile::kColumns % kSlabColumns == 0);
    const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    if ((Tile::kRows < kStep && row >= Tile::kRows) || column >= Tile::kColumns) return;
    const Element* source = origin_ + (first_row + row) * stride_ + column;
    TE_UNROLL
    for (int down = 0; down < Tile::kRows; down += kStep, source += kStep * stride_) {
      const uint32_t target =
          tile.address() + Tile::offset_of(row + down % 8, column) + down / 8 * 8 * kSlabRowBytes;
      TE_UNROLL
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        copy_chunk(target + slab * Tile::kSlabBytes, source + slab * kSlabColumns);
      }
    }
  }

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
  if (cache.size[1] % Tile::kRows == 0) {
    copy_operand<Config>(tile, cache, page_holding(params, work, first_row), work.kv_head,
                         first_row);
    return;
  }
  gather_rows<Config::kThreads>(tile, cache.size[3], cache.data, [&](int row) {
    row += first_row;
    return work.seen.contains(row) && work.columns.is_real<true>(row)
               ? page_holding(params, work, row)
                     .row_of<typename Config::Element>(cache, row, work.kv_head)
               : nullptr;
  });
}

}  // namespace te_attn::flash::sm80
