// Adds a fragment's elements to global memory, summing first those that go to one place.
// `target_of(row, column)` gives that place for an element of the warp's 16 rows.
#pragma once

#include "flash/tile/fragment.cuh"

namespace te_attn::flash {

TE_DEVICE void add_unless_zero(float* target, float term) {
  asm volatile(
      "{ .reg .pred p; setp.neu.f32 p, %1, 0f00000000; @p red.global.add.f32 [%0], %1; }" ::"l"(
          target),
      "f"(term));
}

// Additions to one address queue up, and tables that are clamped or bucketed send most there.
TE_DEVICE void add_as_warp(float* target, float term) {
  const auto address = reinterpret_cast<uintptr_t>(target);
  if (__all_sync(kAllLanes, address == __shfl_sync(kAllLanes, address, 0))) {
    TE_UNROLL
    for (int step = 1; step < 32; step *= 2) term += __shfl_xor_sync(kAllLanes, term, step);
    if (lane_index() != 0) term = 0;
  }
  add_unless_zero(target, term);
}

// This lane and its partner add up their first `kCount` values. One is left with the even sums and
// the other with the odd ones, in half the room.
template <int kCount, int kRoom>
TE_DEVICE void halve_with(int partner, bool keeps_odd, float (&values)[kRoom]) {
  TE_UNROLL
  for (int i = 0; i < kCount / 2; ++i) {
    const float even = values[2 * i], odd = values[2 * i + 1];
    values[i] = (keeps_odd ? odd : even) + __shfl_sync(kAllLanes, keeps_odd ? even : odd, partner);
  }
}

template <int kColumns, typename TargetOf>
TE_DEVICE void scatter_by_row(Fragment<kColumns> terms, TargetOf target_of) {
  float shares[2] = {0, 0};
  terms.for_each([&](float term, int half, int) { shares[half] += term; });
  const float sum = quad_sum_by_row(shares);
  add_as_warp(target_of(lane_row() + threadIdx.x % 2 * 8, 0), threadIdx.x % 4 < 2 ? sum : 0);
}

template <int kColumns, typename TargetOf>
TE_DEVICE void scatter_by_column(Fragment<kColumns> terms, TargetOf target_of) {
  constexpr int kCount = round_up(kColumns / 4, 8);
  float sums[kCount] = {};
  terms.for_each([&](float term, int, int offset) { sums[offset / 8 * 2 + offset % 2] += term; });
  const int lane = lane_index(), row = lane_row();
  halve_with<kCount>(lane ^ 4, row & 1, sums);
  halve_with<kCount / 2>(lane ^ 8, row & 2, sums);
  halve_with<kCount / 4>(lane ^ 16, row & 4, sums);
  TE_UNROLL
  for (int i = 0; i < kCount / 8; ++i) {
    add_as_warp(target_of(0, 32 * i + row / 2 * 8 + lane_column() + row % 2), sums[i]);
  }
}

// Diagonal 8 * (n - 2) + m, where 0 <= m < 8, is summed in entry n. Each of a lane's two columns
// keeps to one m, and so does one element in each of the other seven rows of lanes.
template <int kColumns, typename TargetOf>
TE_DEVICE void scatter_by_diagonal(const Fragment<kColumns>& terms, TargetOf target_of) {
  constexpr int kCount = round_up(kColumns / 8 + 2, 4);
  const int row = lane_row();
  const auto term = [&](int half, int offset) {
    return offset >= 0 && offset < kColumns ? terms.at(half, offset) : 0;
  };
  const auto own_share = [&](int n, int column) {
    const auto both_rows = [&](int offset) { return term(0, offset) + term(1, offset + 8); };
    const int offset = 8 * (n - 2) + column;
    return lane_column() + column >= row ? both_rows(offset) : both_rows(offset + 8);
  };
  const auto lane_at = [&](int other_row, int step) {
    return 4 * other_row + (threadIdx.x + step) % 4;
  };
  float sums[kCount];
  TE_UNROLL
  for (int n = 0; n < kCount; ++n) {
    sums[n] =
        own_share(n, 0) + __shfl_sync(kAllLanes, own_share(n, 1), lane_at(row ^ 1, -(row & 1)));
  }
  halve_with<kCount>(lane_at(row ^ 2, row & 2 ? -1 : 1), row & 2, sums);
  halve_with<kCount / 2>(lane_at(row ^ 4, 2), row & 4, sums);
  TE_UNROLL
  for (int i = 0; i < kCount / 4; ++i) {
    add_as_warp(target_of(0, 8 * (4 * i + row / 2 - 2) + ((lane_column() - row) & 7)), sums[i]);
  }
}

}  // namespace te_attn::flash
