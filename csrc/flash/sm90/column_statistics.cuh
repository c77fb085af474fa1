// How a pass whose columns are queries gets their statistics out of shared memory, which is what
// limits the backward.
#pragma once

#include "flash/sm90/products.cuh"
#include "flash/tile/statistics.cuh"

namespace te_attn::flash::sm90 {

// Adds folded statistics to a product with one more wgmma. A query's eight values are a row of its
// right operand, and every row of its left operand is 1 over three of them and 0 elsewhere.
class alignas(128) Folding {
 public:
  enum Which { kBase, kDelta };

  TE_DEVICE void init() {
    constexpr uint32_t kLow = 0x3F80, kHigh = kLow << 16;  // bfloat16's 1 in each half
    for (int row = 0; row < 8; ++row) {
      ones_[kBase][row] = {kLow | kHigh, kLow, 0, 0};
      ones_[kDelta][row] = {0, kHigh, kLow | kHigh, 0};
      zeros_[row] = {};
    }
  }

  // As part of a product that the caller begins and ends.
  template <typename Config>
  TE_DEVICE void add(Which which, const FoldedStatistics<Config>& statistics,
                     Fragment<Config::kColumns>& product) const {
    constexpr int kBlockBytes = sizeof(zeros_);
    wgmma<__nv_bfloat16, false>(product.value,
                                unswizzled(ones_[which], 0, (2 - which) * kBlockBytes),
                                unswizzled(&statistics, kBlockBytes, 0), true);
  }

 private:
  // An operand made of 8 x 8 blocks, with these steps in bytes to the block below and to the right.
  TE_DEVICE static uint64_t unswizzled(const void* start, uint64_t down, uint32_t across) {
    return down >> 4 << 32 |
           warp_uniform((shared_address(start) >> 4 & 0x3FFF) | across >> 4 << 16);
  }

  uint4 ones_[2][8], zeros_[8];
};

// Shared memory answers slowly while wgmma reads it, so plain shifts are fetched before that
// starts, and the deltas take their registers during the exponentials.
template <typename Config>
struct FetchedStatistics {
  const PlainStatistics<Config>& shared;
  float shifts[Config::kColumns / 4], deltas[Config::kColumns / 4];

  TE_DEVICE explicit FetchedStatistics(const PlainStatistics<Config>& source) : shared(source) {
    TE_UNROLL
    for (int i = 0; i < Config::kColumns / 4; ++i) shifts[i] = shared.shift(0, i / 2 * 8 + i % 2);
  }
  TE_DEVICE void fetch_deltas() {
    TE_UNROLL
    for (int i = 0; i < Config::kColumns / 4; i += 2) {
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(deltas[i]), "=f"(deltas[i + 1])
                   : "r"(shared_address(shared.deltas + lane_column()) + 16 * i));
    }
  }
  TE_DEVICE bool has_large_scores() const { return shared.has_large_scores(); }
  TE_DEVICE float shift(int, int offset) const { return shifts[offset / 8 * 2 + offset % 2]; }
  TE_DEVICE float delta(int, int offset) const { return deltas[offset / 8 * 2 + offset % 2]; }
  TE_DEVICE float base(const float* in_scratch, int half, int offset) const {
    return shared.base(in_scratch, half, offset);
  }
};

}  // namespace te_attn::flash::sm90
