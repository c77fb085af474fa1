// Hopper's tensor cores, which a warpgroup drives together. They offer what WarpCores does. A held
// operand lives in shared memory.
#pragma once

#include "flash/sliced/sliced_tile.cuh"
#include "flash/sm90/products.cuh"
#include "flash/sm90/sync.cuh"

namespace te_attn::flash::sliced {

struct GroupCores {
  static constexpr bool kNeedsHopper = true;
  static constexpr int kPieceColumns = 128;

  TE_DEVICE static void publish_shared_memory() { sm90::fence_async_proxy(); }

  template <int kColumns>
  TE_DEVICE static void settle(Operand<kColumns>& operand) {
    sm90::pin(operand);
  }

  template <int kWidth, typename Multiply, typename Meanwhile>
  TE_DEVICE static void run(Fragment<kWidth>& sums, Multiply multiply, Meanwhile meanwhile) {
    sm90::pin(sums);
    sm90::begin_product();
    multiply();
    sm90::end_product();
    meanwhile();
    sm90::await_products<0>(sums);
  }

  template <typename Part, int kWidth, typename Right>
  TE_DEVICE static void multiply(Fragment<kWidth>& sums, Operand<Right::kRows>& left,
                                 const Right& right, int first, bool adds) {
    // One instruction makes at most 256 columns.
    constexpr int kFront = kWidth <= 256 ? kWidth : 192, kBack = kWidth - kFront;
    const sm90::Descriptor<Right> right_at(right);
    TE_UNROLL
    for (int step = 0; step < Right::kRows / 16; ++step) {
      sm90::wgmma<Part>(columns_of<kFront>(sums, 0), left.step[step], right_at.at(16 * step, first),
                        adds || step > 0);
      if constexpr (kBack > 0) {
        sm90::wgmma<Part>(columns_of<kBack>(sums, kFront), left.step[step],
                          right_at.at(16 * step, first + kFront), adds || step > 0);
      }
    }
  }

  template <typename Config, int kWidth>
  class Held {
    using Tile = SharedTile<Config::kRows, kWidth>;
    static_assert(Config::kRows % sm90::kGroupRows == 0, "a team is made of warpgroups");

   public:
    using Storage = SlicedTile<Config, Config::kRows, kWidth>;
    TE_DEVICE explicit Held(Storage& rows) : rows_(rows) {}

    template <typename RowAt>
    TE_DEVICE void start_copying(const Tensor& tensor, RowAt row_at) {
      rows_.start_copying(tensor, row_at);
    }
    TE_DEVICE void split_in_place() { rows_.split_in_place(); }
    TE_DEVICE float scale(int half) const {
      return rows_.scales()[Config::strip_row() + lane_row() + 8 * half];
    }

    template <typename Right>
    TE_DEVICE void times_transpose(Fragment<Right::kRows>& sums, int part, const Right& right,
                                   bool adds) const {
      const int first_row = Config::strip_row() / sm90::kGroupRows * sm90::kGroupRows;
      const sm90::Descriptor<Tile> left_at(
          *reinterpret_cast<const Tile*>(rows_.part(part).bytes + first_row * kSlabRowBytes));
      const sm90::Descriptor<Right> right_at(right);
      TE_UNROLL
      for (int summed = 0; summed < kWidth; summed += 16) {
        sm90::wgmma<typename Config::Part, false>(sums.value, left_at.at(0, summed),
                                                  right_at.at(0, summed), adds || summed > 0);
      }
    }

   private:
    Storage& rows_;
  };

 private:
  template <int kCount, int kWidth>
  TE_DEVICE static auto& columns_of(Fragment<kWidth>& sums, int first) {
    return *reinterpret_cast<float (*)[kCount / 2]>(sums.value + first / 2);
  }
};

}  // namespace te_attn::flash::sliced
