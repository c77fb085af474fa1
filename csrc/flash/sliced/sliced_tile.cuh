// Rows of an operand in shared memory, a slice for each team. Eight lanes look after each row.
#pragma once

#include "flash/sliced/split.cuh"
#include "flash/tile/async_copy.cuh"

namespace te_attn::flash::sliced {

template <typename Tile, int kSlices, bool kIsSplit>
struct TileMemory {
  Tile parts[kSlices][1];
};

template <typename Tile, int kSlices>
struct TileMemory<Tile, kSlices, true> {
  Tile parts[kSlices][2];
  float scales[kSlices][Tile::kRows];
};

template <typename Config, int kRows, int kWidth>
class SlicedTile {
  using Element = typename Config::Element;
  using Tile = SharedTile<kRows, kWidth>;
  static constexpr int kSlabs = Tile::kSlabs;
  using OwnValues = float4[kSlabs][2];  // a lane's share of one row of float32

 public:
  TE_DEVICE const Tile& part(int which) const { return memory_.parts[Config::slice()][which]; }
  TE_DEVICE const float* scales() const { return memory_.scales[Config::slice()]; }

  // `row_at(r)` gives the tile's row r in `tensor`, or null for zeros.
  template <typename RowAt>
  TE_DEVICE void start_copying(const Tensor& tensor, RowAt row_at) {
    constexpr int kChunk = 16 / sizeof(Element);
    const int in_slice = lane() * kChunk, first = Config::slice() * kWidth + in_slice;
    for_each_own_row([&](int row) {
      const Element* found = row_at(row);
      const Element* source = found ? found + first : static_cast<const Element*>(tensor.data);
      const int width = found ? tensor.size[3] - first : 0;
      TE_UNROLL
      for (int column = 0; column < kWidth; column += 8 * kChunk) {
        if (column + 8 * kChunk <= kWidth || column + in_slice < kWidth) {
          copy_chunk(landing_place(row, column), source + column, column < width);
        }
      }
    });
  }

  // Once this thread's copies have landed, replaces float32 values by their parts. Returns whether
  // it met a faint one.
  template <Values kKept = Values::kAll>
  TE_DEVICE bool split_in_place() {
    bool has_faint_values = false;
    if constexpr (Config::kIsSplit) {
      __syncwarp();
      for_each_own_row([&](int row) { has_faint_values |= split_row<kKept>(row); });
    }
    return has_faint_values;
  }

 private:
  TE_DEVICE static int lane() { return threadIdx.x % 8; }

  template <typename Visit>
  TE_DEVICE static void for_each_own_row(Visit visit) {
    constexpr int kStep = Config::kTeamThreads / 8;
    TE_UNROLL
    for (int first = 0; first < kRows; first += kStep) {
      const int row = first + Config::team_thread() / 8;
      if (first + kStep <= kRows || row < kRows) visit(row);
    }
  }

  // Of this lane's chunk, when its eight lanes copy from `column` on. The first half of a slab of
  // float32 waits where the high parts will be, and the second where the low parts will. There
  // neighbouring chunks trade places, which spares the split a bank conflict.
  TE_DEVICE uint32_t landing_place(int row, int column) const {
    const int which = column % kSlabColumns / (kSlabColumns / Config::kParts);
    return part(which).address() + Tile::offset_of(row, 8 * (lane() ^ which)) +
           column / kSlabColumns * Tile::kSlabBytes;
  }

  template <typename Chunk>
  TE_DEVICE Chunk& chunk_at(int which, int row, int slab, int column) {
    return *reinterpret_cast<Chunk*>(memory_.parts[Config::slice()][which].bytes +
                                     Tile::offset_of(row, column) + slab * Tile::kSlabBytes);
  }

  template <typename Visit>
  TE_DEVICE static void for_each_value(OwnValues& values, Visit visit) {
    TE_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) {
      float4& four = values[i / 2][i % 2];
      visit(four.x), visit(four.y), visit(four.z), visit(four.w);
    }
  }

  TE_DEVICE static RowScale scale_of(OwnValues& values) {
    float largest = 0;
    for_each_value(values, [&](float value) { largest = fmaxf(largest, fabsf(value)); });
    largest = quad_max(largest);
    return RowScale(fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 4)));
  }

  TE_DEVICE static bool any_is_faint(OwnValues& values, const RowScale& scale) {
    // Doubling the bits drops the sign, and taking 1 from them makes a zero the largest.
    uint32_t least = ~0u;
    for_each_value(values,
                   [&](float value) { least = min(least, 2 * __float_as_uint(value) - 1); });
    return least < 2 * __float_as_uint(scale.faint_below());
  }

  template <Values kKept>
  TE_DEVICE bool split_row(int row) {
    const int column = 8 * lane(), which = lane() / 4;
    const auto exists = [&](int slab) {
      return (slab + 1) * kSlabColumns <= kWidth || slab * kSlabColumns + column < kWidth;
    };
    OwnValues values;
    TE_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) {
      values[i / 2][i % 2] =
          exists(i / 2) ? chunk_at<float4>(which, row, i / 2, lane() % 4 * 16 + 8 * (i % 2 ^ which))
                        : float4{};
    }
    RowScale scale = scale_of(values);
    const bool has_faint_values = any_is_faint(values, scale);
    if constexpr (kKept != Values::kAll) {
      for_each_value(values, [&](float& value) {
        const bool is_faint = fabsf(value) < scale.faint_below();
        if (is_faint != (kKept == Values::kFaint)) value = 0;
      });
    }
    if constexpr (kKept == Values::kFaint) scale = scale_of(values);
    __syncwarp();  // every lane has read what another is about to overwrite
    TE_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const float4 &first = values[slab][0], &second = values[slab][1];
      uint4 high, low;
      scale.split(first.x, first.y, high.x, low.x), scale.split(first.z, first.w, high.y, low.y);
      scale.split(second.x, second.y, high.z, low.z);
      scale.split(second.z, second.w, high.w, low.w);
      chunk_at<uint4>(kHigh, row, slab, column) = high;
      chunk_at<uint4>(kLow, row, slab, column) = low;
    }
    if (lane() == 0) memory_.scales[Config::slice()][row] = scale.value();
    return has_faint_values;
  }

  TileMemory<Tile, Config::kSlices, Config::kIsSplit> memory_;
};

// Waits for the whole block's copies, which are to these tiles. The barrier also ends every warp's
// earlier reads.
template <typename Config, typename... Tiles>
TE_DEVICE void await_tiles(Tiles&... tiles) {
  await_own_copies();
  (tiles.split_in_place(), ...);
  Config::Cores::publish_shared_memory();
  __syncthreads();
}

// The same for one tile. If kIsWeighted, add_product will read it, and this returns whether
// add_faint_values must come first.
template <typename Config, bool kIsWeighted, Values kKept = Values::kAll, typename Tile>
TE_DEVICE bool await_tile(Tile& tile) {
  await_own_copies();
  const bool has_faint_values = tile.template split_in_place<kKept>();
  Config::Cores::publish_shared_memory();
  if constexpr (kIsWeighted && Config::kIsSplit) return __syncthreads_or(has_faint_values);
  __syncthreads();
  return false;
}

// Copies one head of one sequence, from `first_row` on, to a tile or a held operand.
template <typename Config, typename Target>
TE_DEVICE void start_copying_rows(Target& target, const Tensor& tensor, const Side& side, int head,
                                  int first_row) {
  const auto* origin = side.row_of<typename Config::Element>(tensor, first_row, head);
  target.start_copying(tensor, [&](int row) {
    return side.is_real<Config::kHoles>(first_row + row) ? origin + row * tensor.stride[1]
                                                         : nullptr;
  });
}

}  // namespace te_attn::flash::sliced
