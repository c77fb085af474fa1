// A warpgroup's matrix products. Each runs in the background until it is awaited.
#pragma once

#include "flash/sm90/wgmma.cuh"
#include "flash/tile/shared_tile.cuh"

namespace te_attn::flash::sm90 {

// How wgmma is told where a SharedTile lies.
template <typename Tile>
class Descriptor {
 public:
  TE_DEVICE explicit Descriptor(const Tile& tile) : Descriptor(tile, Tile::kSlabBytes) {}
  TE_DEVICE Descriptor(const Tile& tile, uint32_t to_next_slab)
      : low_(warp_uniform(tile.address() >> 4 | to_next_slab >> 4 << 16)) {}

  // For rows and columns that are multiples of 16.
  TE_DEVICE uint64_t at(int row, int column) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{8 * kSlabRowBytes >> 4} << 32;
    const uint32_t offset =
        column / kSlabColumns * Tile::kSlabBytes + row * kSlabRowBytes + column % kSlabColumns * 2;
    return kSwizzle128 | kEightRows | (low_ + (offset >> 4));
  }

 private:
  uint32_t low_;
};

template <int kColumns>
TE_DEVICE void pin(Fragment<kColumns>& fragment) {
  fragment.for_each([](float& value, int, int) { pin_register(value); });
}

template <int kColumns>
TE_DEVICE void pin(Operand<kColumns>& operand) {
  TE_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) pin_register(operand.step[i / 4][i % 4]);
}

// ptxas would give a plain copy the registers of its source, and then find them written while a
// product reads them. It cannot know that blockIdx.y is 0.
template <int kColumns>
TE_DEVICE Operand<kColumns> distinct_copy(Operand<kColumns> operand) {
  TE_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) operand.step[i / 4][i % 4] += blockIdx.y;
  return operand;
}

TE_DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TE_DEVICE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all products but the kRunning latest; `results` are what the finished ones wrote.
template <int kRunning, typename... Results>
TE_DEVICE void await_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
  (pin(results), ...);
}

// result (+)= left * right^T, with `right` from `first_row` on, as part of a product that the
// caller begins and ends.
template <typename Element, int kWidth, typename Left, typename Right>
TE_DEVICE void add_times_transpose(Fragment<kWidth>& result, const Left& left, const Right& right,
                                   bool adds, int first_row = 0) {
  const Descriptor<Left> left_at(left);
  const Descriptor<Right> right_at(
      *reinterpret_cast<const Right*>(right.bytes + first_row * kSlabRowBytes));
  TE_UNROLL
  for (int summed = 0; summed < Left::kColumns; summed += 16) {
    wgmma<Element, false>(result.value, left_at.at(0, summed), right_at.at(0, summed),
                          adds || summed > 0);
  }
}

template <typename Element, typename Left, typename Right>
TE_DEVICE void multiply_by_transpose(Fragment<Right::kRows>& result, const Left& left,
                                     const Right& right, bool adds = false) {
  begin_product();
  add_times_transpose<Element>(result, left, right, adds);
  end_product();
}

// sums (+)= left * right, in kParts instructions side by side.
template <typename Element, int kParts = 1, typename Right>
TE_DEVICE void multiply(Fragment<Right::kColumns>& sums, Operand<Right::kRows>& left,
                        const Right& right, bool adds = true) {
  const Descriptor<Right> right_at(right);
  pin(left);
  pin(sums);
  begin_product();
  TE_UNROLL
  for (int step = 0; step < Right::kRows / 16; ++step) {
    constexpr int kWidth = Right::kColumns / kParts;
    TE_UNROLL
    for (int column = 0; column < Right::kColumns; column += kWidth) {
      wgmma<Element>(reinterpret_cast<float (&)[kWidth / 2]>(sums.value[column / 2]),
                     left.step[step], right_at.at(16 * step, column), adds || step > 0);
    }
  }
  end_product();
}

// sums (+)= left^T * right, for one slab of each, as part of a product that the caller begins and
// ends.
template <typename Element, int kWidth, typename Slab>
TE_DEVICE void add_transpose_times(Fragment<kWidth>& sums, const Slab& left, const Slab& right,
                                   bool adds) {
  const Descriptor<Slab> left_at(left), right_at(right);
  TE_UNROLL
  for (int summed = 0; summed < Slab::kRows; summed += 16) {
    wgmma<Element, true>(sums.value, left_at.at(summed, 0), right_at.at(summed, 0),
                         adds || summed > 0);
  }
}

// What gives a product 8 more columns, each with the sums of the left operand's rows. For wgmma it
// is the next slab of every 16 rows of the right operand, and so must lie after that.
class Ones {
 public:
  template <typename Element>
  TE_DEVICE void init() {
    const uint32_t pair = pack_pair<Element>(1, 1);
    for (int row = 0; row < tile_.kRows; ++row) {
      *reinterpret_cast<uint4*>(tile_.bytes + tile_.offset_of(row, 0)) = {pair, pair, pair, pair};
    }
  }

  // Gives the descriptor of 16 rows of `slab` with the ones beside them, from the first row's
  // number.
  template <typename Slab>
  TE_DEVICE auto beside(const Slab& slab) const {
    return [slab_at = Descriptor<Slab>(slab, tile_.address() - slab.address())](int row) {
      return slab_at.at(row, 0) - (row * kSlabRowBytes >> 4 << 16);
    };
  }

 private:
  SharedTile<16, kSlabColumns> tile_;
};

// As add_transpose_times, with the sums of `left`'s columns in the last 8 columns.
template <typename Element, typename Slab>
TE_DEVICE void add_transpose_times(Fragment<kSlabColumns + 8>& sums, const Slab& left,
                                   const Slab& right, const Ones& ones, bool adds) {
  const Descriptor<Slab> left_at(left);
  const auto right_at = ones.beside(right);
  TE_UNROLL
  for (int summed = 0; summed < Slab::kRows; summed += 16) {
    wgmma<Element, true>(sums.value, left_at.at(summed, 0), right_at(summed), adds || summed > 0);
  }
}

// As multiply, and row_sums (+)= the sums of `left`'s rows.
template <typename Element, typename Right>
TE_DEVICE void multiply_and_sum(Fragment<Right::kColumns>& sums, Fragment<8>& row_sums,
                                Operand<Right::kRows>& left, const Right& right, const Ones& ones,
                                bool adds = true) {
  constexpr int kSlabSums = kSlabColumns / 2, kLast = Right::kSlabs - 1;
  static_assert(Right::kColumns % kSlabColumns == 0 && kLast <= 1);
  const Descriptor<Right> first_at(right);
  const auto last_at = ones.beside(right.slab(kLast));
  pin(left), pin(sums), pin(row_sums);
  float first[kSlabSums], last[kSlabSums + Fragment<8>::kSize];
  const auto for_each_pair = [&](auto visit) {
    TE_UNROLL
    for (int i = 0; i < kSlabSums; ++i) {
      if (kLast > 0) visit(first[i], sums.value[i]);
      visit(last[i], sums.value[kLast * kSlabSums + i]);
      if (i < row_sums.kSize) visit(last[kSlabSums + i], row_sums.value[i]);
    }
  };
  for_each_pair([](float& operand, float& value) { operand = value; });
  begin_product();
  TE_UNROLL
  for (int step = 0; step < Right::kRows / 16; ++step) {
    if (kLast > 0)
      wgmma<Element>(first, left.step[step], first_at.at(16 * step, 0), adds || step > 0);
    wgmma<Element>(last, left.step[step], last_at(16 * step), adds || step > 0);
  }
  end_product();
  for_each_pair([](float& operand, float& value) { value = operand; });
}

}  // namespace te_attn::flash::sm90
