// Asynchronous copies from global to shared memory.
#pragma once

#include "flash/tile/score_gradient.cuh"
#include "flash/tile/shared_tile.cuh"

namespace te_attn::flash::sm80 {

// Copies 16 bytes, or writes 16 zeros and reads nothing.
TE_DEVICE void copy_chunk(uint32_t target, const void* source, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(exists ? 16 : 0)
               : "memory");
}

TE_DEVICE void copy_chunk(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source)
               : "memory");
}

// Waits for the whole block's copies. The barrier also ends every warp's earlier reads.
TE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Eight threads copy 128 bytes of a row. `row_at(r)` gives the tile's row r, or null for zeros.
template <int kThreads, typename Tile, typename RowAt>
TE_DEVICE void gather_rows(Tile& tile, int width, const void* any_address, RowAt row_at) {
  const int column = threadIdx.x % 8 * 8;
  TE_NO_UNROLL
  for (int row = threadIdx.x / 8; row < Tile::kRows; row += kThreads / 8) {
    const auto* source = row_at(row);
    const uint32_t target = tile.address() + Tile::offset_of(row, column);
    TE_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int from = column + slab * kSlabColumns;
      const bool exists = source && from < width;
      copy_chunk(target + slab * Tile::kSlabBytes, exists ? source + from : any_address, exists);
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
    const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    if (Tile::kRows < kStep && row >= Tile::kRows) return;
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
TE_DEVICE void copy_statistics(SharedStatistics<Config>& target, const Params& params,
                               int64_t index) {
  const int offset = 4 * threadIdx.x;
  if (offset >= target.kQueries) return;
  copy_chunk(shared_address(target.shifts + offset), params.queries.shift + index + offset);
  copy_chunk(shared_address(target.deltas + offset), params.queries.delta + index + offset);
  if (Config::has(kBias, params.features)) {
    copy_chunk(shared_address(target.bases + offset), params.queries.base + index + offset);
  }
}

template <typename Config, typename Tile>
TE_DEVICE void copy_operand(Tile& tile, const Tensor& tensor, const Side& side, int head, int row) {
  RowSource<Config>(tensor, side, head, tensor.size[3]).copy_to(tile, row);
}

// Copies keys or values from a paged cache. Page numbers are clamped to the cache.
template <typename Config, typename Tile>
TE_DEVICE void copy_from_pages(Tile& tile, const Tensor& cache, const Tensor& page_table,
                               const Work& work, int first_row) {
  using Element = typename Config::Element;
  const unsigned page_size = cache.size[1];
  const auto page_of = [&](int row) {
    const int slot = smaller<int>(row / page_size, page_table.size[1] - 1);
    return clamped(*page_table.at<int>(work.batch, slot), 0, cache.size[0] - 1);
  };
  if (page_size % Tile::kRows == 0) {
    // The tile lies in one page, which then stands for the whole sequence.
    Side page = work.columns;
    page.entry = page_of(first_row);
    page.start = first_row % page_size - first_row;
    copy_operand<Config>(tile, cache, page, work.kv_head, first_row);
    return;
  }
  gather_rows<Config::kThreads>(tile, cache.size[3], cache.data, [&](int row) {
    row += first_row;
    return work.columns.is_real<true>(row)
               ? cache.at<Element>(page_of(row), row % page_size, work.kv_head)
               : nullptr;
  });
}

}  // namespace te_attn::flash::sm80
