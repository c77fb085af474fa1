// A warp's 16 rows of a matrix, in registers. mma.sync and wgmma lay them out alike.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "flash/tile/ptx.cuh"

namespace te_attn::flash {

// Lane l holds rows l / 4 and l / 4 + 8 (its two "halves"), and of every 8 columns the pair that
// starts at 2 * (l % 4). The four lanes that share a row are a quad.
TE_DEVICE int lane_row() { return lane_index() / 4; }
TE_DEVICE int lane_column() { return threadIdx.x % 4 * 2; }

template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;
  float value[kSize];

  TE_DEVICE static constexpr int index_of(int half, int offset) {
    return offset / 8 * 4 + half * 2 + offset % 2;
  }
  TE_DEVICE float& at(int half, int offset) { return value[index_of(half, offset)]; }
  TE_DEVICE float at(int half, int offset) const { return value[index_of(half, offset)]; }

  // Calls visit(element, half, offset); the element's column is lane_column() + offset.
  template <typename Visit>
  TE_DEVICE void for_each(Visit visit) {
    TE_UNROLL
    for (int i = 0; i < kSize; ++i) visit(value[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }
};

// The same rows rounded to 16 bits, as the left operand of a product: one step per 16 columns.
template <int kColumns>
struct Operand {
  uint32_t step[kColumns / 16][4];
};

template <typename Element>
constexpr bool kIsFloat32 = std::is_same_v<Element, float>;

// A fragment rounded to an element type.
template <typename Element, int kColumns>
using Rounded = std::conditional_t<kIsFloat32<Element>, Fragment<kColumns>, Operand<kColumns>>;

template <typename Element>
TE_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<Element, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <typename Element>
TE_DEVICE float2 unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<Element, __half>) {
    float2 pair;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, "
        "high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000u)};
  }
}

template <typename Element, int kColumns>
TE_DEVICE Rounded<Element, kColumns> to_operand(const Fragment<kColumns>& fragment) {
  if constexpr (kIsFloat32<Element>) {
    return fragment;
  } else {
    Operand<kColumns> operand;
    TE_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      operand.step[i / 4][i % 4] =
          pack_pair<Element>(fragment.value[2 * i], fragment.value[2 * i + 1]);
    }
    return operand;
  }
}

TE_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

TE_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// Sums two rows for the price of one: even lanes get the first row's sum, and odd lanes the
// second's.
TE_DEVICE float quad_sum_by_row(const float (&shares)[2]) {
  const bool odd = threadIdx.x % 2;
  const float sum =
      (odd ? shares[1] : shares[0]) + __shfl_xor_sync(kAllLanes, odd ? shares[0] : shares[1], 1);
  return sum + __shfl_xor_sync(kAllLanes, sum, 2);
}

// Gives every lane both rows' values, from the one that it has.
TE_DEVICE void share_rows(float own, float (&both)[2]) {
  const bool odd = threadIdx.x % 2;
  const float other = __shfl_xor_sync(kAllLanes, own, 1);
  both[0] = odd ? other : own;
  both[1] = odd ? own : other;
}

// Word i of the quad's lane j trades places with word j of lane i.
TE_DEVICE void quad_transpose(uint32_t (&words)[4]) {
  TE_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
    TE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? received : words[i];
      words[i + bit] = upper ? words[i + bit] : received;
    }
  }
}

template <typename Element, int kColumns>
TE_DEVICE Fragment<kColumns> to_fragment(const Operand<kColumns>& operand) {
  Fragment<kColumns> fragment;
  TE_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) {
    const float2 pair = unpack_pair<Element>(operand.step[i / 4][i % 4]);
    fragment.value[2 * i] = pair.x, fragment.value[2 * i + 1] = pair.y;
  }
  return fragment;
}

template <int kColumns>
TE_DEVICE Fragment<kColumns> times(Fragment<kColumns> fragment, float factor) {
  fragment.for_each([&](float& value, int, int) { value *= factor; });
  return fragment;
}

// Adds the sums of a lane's two rows, as they were rounded, to its shares of them.
template <typename Element, int kColumns>
TE_DEVICE void add_row_sums(const Operand<kColumns>& operand, float (&shares)[2]) {
  to_fragment<Element>(operand).for_each(
      [&](float value, int half, int) { shares[half] += value; });
}

// Scales a lane's two rows and rounds them. A scale of 0 gives zeros, whatever the registers hold.
template <typename Element, int kColumns>
TE_DEVICE Rounded<Element, kColumns> to_result(Fragment<kColumns> fragment,
                                               const float (&scale)[2]) {
  fragment.for_each([&](float& value, int half, int) { value *= scale[half]; });
  auto result = to_operand<Element>(fragment);
  if constexpr (kIsFloat32<Element>) {
    result.for_each([&](float& value, int half, int) { value = scale[half] == 0 ? 0 : value; });
  } else if (__any_sync(kAllLanes, scale[0] == 0 || scale[1] == 0)) {
    TE_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      if (scale[i % 2] == 0) result.step[i / 4][i % 4] = 0;
    }
  }
  return result;
}

// Writes the first `width` columns of one of a lane's rows, 16 bytes at a time, straight from
// registers: no shared memory, so no barrier.
template <typename Element, int kColumns>
TE_DEVICE void store_row(const Operand<kColumns>& result, int half, Element* row, int width) {
  uint4* chunks = reinterpret_cast<uint4*>(row) + threadIdx.x % 4;
  width = (kColumns % 32 ? smaller(width, kColumns) : width) - 4 * lane_column();
  TE_UNROLL
  for (int first = 0; first < kColumns; first += 32) {
    uint32_t words[4];
    TE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int step = first / 16 + i / 2;
      words[i] = step < kColumns / 16 ? result.step[step][i % 2 * 2 + half] : 0;
    }
    quad_transpose(words);
    if (first < width) chunks[first / 8] = {words[0], words[1], words[2], words[3]};
  }
}

template <int kColumns>
TE_DEVICE void store_row(const Fragment<kColumns>& result, int half, float* row, int width) {
  TE_UNROLL
  for (int offset = 0; offset < kColumns; offset += 8) {
    if (offset >= width) break;
    *reinterpret_cast<float2*>(row + offset + lane_column()) = {result.at(half, offset),
                                                                result.at(half, offset + 1)};
  }
}

}  // namespace te_attn::flash
