// A matrix of 16-bit elements in shared memory, in the layout that TMA and wgmma call the 128-byte
// swizzle. ldmatrix reads it without bank conflicts too.
#pragma once

#include "flash/tile/fragment.cuh"

namespace te_attn::flash {

constexpr int kSlabColumns = 64, kSlabRowBytes = 128;

// Stored as slabs of 64 columns, of which the last may be partly unused. In each row, the index of
// a 16-byte chunk is XORed with row % 8.
template <int kTileRows, int kTileColumns>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kTileRows, kColumns = kTileColumns;
  static constexpr int kSlabs = ceil_div(kColumns, kSlabColumns);
  static constexpr int kSlabBytes = kRows * kSlabRowBytes, kBytes = kSlabs * kSlabBytes;
  static_assert(kRows % 8 == 0 && kColumns % 16 == 0, "a tile is made of whole blocks");

  unsigned char bytes[kBytes];

  TE_DEVICE static int offset_of(int row, int column) {
    return column / kSlabColumns * kSlabBytes + row * kSlabRowBytes +
           ((column % kSlabColumns * 2) ^ (row % 8 * 16));
  }
  TE_DEVICE uint32_t address() const { return shared_address(bytes); }
  TE_DEVICE const auto& slab(int index) const {
    return reinterpret_cast<const SharedTile<kRows, kSlabColumns>*>(bytes)[index];
  }

  // The row that this lane addresses in a 16 x 16 block at multiples of 16. The block's four
  // quarters run down and then across, or across and then down. With a `row_step` of 0, every 8
  // rows are the first 8.
  template <bool kDownFirst>
  TE_DEVICE uint32_t block_address(unsigned row, unsigned column,
                                   unsigned row_step = kSlabRowBytes) const {
    const unsigned lane = threadIdx.x % 32;
    const unsigned down = kDownFirst ? lane / 8 % 2 : lane / 16;
    const unsigned across = kDownFirst ? lane / 16 : lane / 8 % 2;
    const unsigned in_row = (across ^ lane % 8) * 16 ^ column % kSlabColumns * 2;
    return address() + lane % 8 * kSlabRowBytes + down * 8 * row_step + in_row + row * row_step +
           column / kSlabColumns * kSlabBytes;
  }

  // Loads a 16 x 16 block, or its transpose, as one step of an Operand.
  template <bool kTranspose>
  TE_DEVICE void load_operand(uint32_t (&words)[4], int row, int column,
                              int row_step = kSlabRowBytes) const {
    load_matrices<kTranspose>(words, block_address<!kTranspose>(row, column, row_step));
  }

  // Stores a warp's operand from `row` on.
  template <int kWidth>
  TE_DEVICE void store_operand(const Operand<kWidth>& operand, int row) {
    TE_UNROLL
    for (int step = 0; step < kWidth / 16; ++step) {
      const uint32_t (&words)[4] = operand.step[step];
#if __CUDA_ARCH__ >= 900
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       block_address<true>(row, 16 * step)),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
#else
      TE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int offset =
            offset_of(row + lane_row() + i % 2 * 8, 16 * step + i / 2 * 8 + lane_column());
        *reinterpret_cast<uint32_t*>(bytes + offset) = words[i];
      }
#endif
    }
  }

  TE_DEVICE void clear_row(int row) {
    TE_UNROLL
    for (int column = 0; column < kColumns; column += 8) {
      *reinterpret_cast<uint4*>(bytes + offset_of(row, column)) = uint4{};
    }
  }
};

struct Absent {};

template <bool kPresent, int kRows, int kColumns>
using TileIf = std::conditional_t<kPresent, SharedTile<kRows, kColumns>, Absent>;

}  // namespace te_attn::flash
