// Conversions from e4m3, all of whose values both 16-bit types hold exactly.
#pragma once

#include "flash/tile/fragment.cuh"

namespace te_attn::flash {

// The values in the lower or the upper half of `bytes`, as a pair of Elements.
template <typename Element>
TE_DEVICE uint32_t widen_pair(uint32_t bytes, bool upper) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  // Split like this, rather than by a shift, the upper half costs no instruction.
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(upper ? high : low));
#else
  // The same exponent and mantissa mean 256 times less in float16. All ones are NaN.
  const uint32_t spread = __byte_perm(bytes, 0, upper ? 0x3424 : 0x1404);
  const uint32_t sizes = spread >> 1 & 0x3F803F80u, nans = (sizes + 0x00800080u) & 0x40004000u;
  const uint32_t shrunk = (spread & 0x80008000u) | sizes | nans;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(shrunk), "r"(0x5C005C00u));
#endif
  if constexpr (std::is_same_v<Element, __half>) return halves;
  const float2 pair = unpack_pair<__half>(halves);
  return pack_pair<Element>(pair.x, pair.y);
}

// Eight values.
template <typename Element>
TE_DEVICE uint4 widen_chunk(uint32_t first, uint32_t second) {
  return {widen_pair<Element>(first, false), widen_pair<Element>(first, true),
          widen_pair<Element>(second, false), widen_pair<Element>(second, true)};
}

}  // namespace te_attn::flash
