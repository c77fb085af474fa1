// Matrix products on mma.sync. A warp owns kStrips strips of 16 rows, which share each load of the
// right operand.
#pragma once

#include "flash/tile/shared_tile.cuh"

namespace te_attn::flash::sm80 {

#define TE_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

template <typename Element>
TE_DEVICE void mma_16x8x16(float* sums, const uint32_t (&left)[4], const uint32_t* right) {
  if constexpr (std::is_same_v<Element, __half>) {
    TE_MMA("f16");
  } else {
    TE_MMA("bf16");
  }
}

#undef TE_MMA

// One step of 16 along the summed axis, which is the right tile's rows or else its columns.
template <typename Element, bool kSumsRows, int kStrips, int kWidth, typename Right, typename Left>
TE_DEVICE void multiply_step(Fragment<kWidth> (&sums)[kStrips], Left left_of, const Right& right,
                             int summed, int first_output = 0) {
  TE_UNROLL
  for (int output = 0; output < kWidth; output += 16) {
    uint32_t words[4];
    const int free = first_output + output;
    load_matrices<kSumsRows>(words, right.template block_address<kSumsRows>(
                                        kSumsRows ? summed : free, kSumsRows ? free : summed));
    TE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      mma_16x8x16<Element>(sums[strip].value + output / 2, left_of(strip), words);
      mma_16x8x16<Element>(sums[strip].value + output / 2 + 4, left_of(strip), words + 2);
    }
  }
}

// sums += this warp's rows of `left`, times the transpose of `right` from `first_row` on.
template <typename Config, int kWidth, typename Left, typename Right>
TE_DEVICE void multiply_by_transpose(Fragment<kWidth> (&sums)[Config::kStrips], const Left& left,
                                     const Right& right, int first_row = 0) {
  TE_UNROLL
  for (int summed = 0; summed < Left::kColumns; summed += 16) {
    uint32_t words[Config::kStrips][4];
    TE_UNROLL
    for (int strip = 0; strip < Config::kStrips; ++strip) {
      left.template load_operand<false>(words[strip], Config::strip_row(strip), summed);
    }
    multiply_step<typename Config::Element, false>(
        sums, [&](int strip) -> auto& { return words[strip]; }, right, summed, first_row);
  }
}

// sums += left * right.
template <typename Element, int kStrips, int kWidth, int kDepth, typename Right>
TE_DEVICE void multiply(Fragment<kWidth> (&sums)[kStrips], const Operand<kDepth> (&left)[kStrips],
                        const Right& right) {
  TE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    multiply_step<Element, true>(
        sums, [&](int strip) -> auto& { return left[strip].step[step]; }, right, 16 * step);
  }
}

}  // namespace te_attn::flash::sm80
