// Asynchronous copies from global to shared memory, 16 bytes for each thread.
#pragma once

#include "flash/tile/shared_tile.cuh"
#include "flash/tile/work.cuh"

namespace te_attn::flash {

// Copies 16 bytes, or writes 16 zeros and reads nothing.
template <bool kKeepsInL1 = false>
TE_DEVICE void copy_chunk(uint32_t target, const void* source, bool exists) {
  const int bytes = exists ? 16 : 0;
  if constexpr (kKeepsInL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(bytes)
                 : "memory");
  }
}

TE_DEVICE void copy_chunk(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source)
               : "memory");
}

TE_DEVICE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// `row_at(r)` gives the tile's row r, or null for zeros. Each lane finds one row, and eight lanes
// then copy 128 bytes of it at a time.
template <int kThreads, bool kKeepsInL1 = false, typename Tile, typename RowAt>
TE_DEVICE void gather_rows(Tile& tile, int width, const void* any_address, RowAt row_at) {
  constexpr int kWarps = kThreads / 32, kBatch = clamped(Tile::kRows / kWarps, 4, 32);
  static_assert(Tile::kRows % kBatch == 0 && kBatch % 4 == 0);
  const int column = threadIdx.x % 8 * 8;
  TE_NO_UNROLL
  for (int first = threadIdx.x / 32 % kWarps * kBatch; first < Tile::kRows;
       first += kWarps * kBatch) {
    const uintptr_t found = reinterpret_cast<uintptr_t>(row_at(first + lane_index() % kBatch));
    TE_NO_UNROLL
    for (int down = 0; down < kBatch; down += 4) {
      const int row = down + lane_index() / 8;
      const auto* source = reinterpret_cast<const uint16_t*>(__shfl_sync(kAllLanes, found, row));
      const uint32_t target = tile.address() + Tile::offset_of(first + row, column);
      TE_UNROLL
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const int from = column + slab * kSlabColumns;
        const bool exists = source && from < width;
        if (from < Tile::kColumns) {
          copy_chunk<kKeepsInL1>(target + slab * Tile::kSlabBytes,
                                 exists ? source + from : any_address, exists);
        }
      }
    }
  }
}

// A decoding work's queries, from row `first` of its tile on.
template <typename Config, int kThreads, typename Tile>
TE_DEVICE void gather_packed_queries(Tile& tile, const Params& params, const Work& work,
                                     int first) {
  using Element = typename Config::Element;
  const Tensor& q = params.inputs.q;
  gather_rows<kThreads>(tile, params.problem.head_qk, q.data, [&](int row) {
    const LaneRows rows = lane_rows<Config>(params, work, first + row, work.head);
    const bool exists = work.rows.is_real<Config::kHoles>(rows.index[0]);
    return exists ? work.rows.row_of<Element>(q, rows.index[0], rows.head[0]) : nullptr;
  });
}

}  // namespace te_attn::flash
