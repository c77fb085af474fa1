// float32 for 16-bit tensor cores. Each row of an operand is scaled by a power of two, to the top
// of float16's range, and each of its values is split into two float16 parts:
//
//   value = (high + low * kLowWeight) * the row's scale
//
// That keeps 22 bits or more of every value down to 2^-28 of the largest in its row. Rows may
// differ by any factor. Smaller values are called faint; see add_faint_values.
#pragma once

#include "flash/tile/fragment.cuh"

namespace te_attn::flash::sliced {

constexpr int kHigh = 0, kLow = 1;
// What a high part leaves is at most 8, which this takes to float16's largest value.
constexpr float kLowScale = 8188, kLowWeight = 1 / kLowScale;

// Which of a row's values to split. The others become zeros.
enum class Values { kAll, kFaint, kOrdinary };

class RowScale {
 public:
  // The row's largest magnitude lands between 2^14 and 2^15.
  TE_DEVICE explicit RowScale(float largest) {
    bits_ = larger(__float_as_uint(largest) & kExponentBits, 15 * kOctave) - 14 * kOctave;
  }

  TE_DEVICE float value() const { return __uint_as_float(bits_); }
  TE_DEVICE float faint_below() const { return value() * 0x1p-14f; }

  // Two neighbours' parts, a word of each kind.
  TE_DEVICE void split(float first, float second, uint32_t& high, uint32_t& low) const {
    const float inverse = __uint_as_float(254 * kOctave - bits_);
    first *= inverse, second *= inverse;
    high = pack_pair<__half>(first, second);
    const float2 kept = unpack_pair<__half>(high);
    low = pack_pair<__half>((first - kept.x) * kLowScale, (second - kept.y) * kLowScale);
  }

 private:
  static constexpr uint32_t kOctave = 1 << 23, kExponentBits = 255 * kOctave;
  uint32_t bits_;
};

// A warp's 16 rows as the left operand of a product.
template <int kColumns>
struct SplitOperand {
  Operand<kColumns> parts[2];
  float scales[2];  // of the lane's two rows

  SplitOperand() = default;
  TE_DEVICE explicit SplitOperand(Fragment<kColumns> values) {
    float largest[2] = {0, 0};
    values.for_each(
        [&](float value, int half, int) { largest[half] = fmaxf(largest[half], fabsf(value)); });
    const RowScale rows[2] = {RowScale(quad_max(largest[0])), RowScale(quad_max(largest[1]))};
    TE_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      rows[i % 2].split(values.value[2 * i], values.value[2 * i + 1],
                        parts[kHigh].step[i / 4][i % 4], parts[kLow].step[i / 4][i % 4]);
    }
    scales[0] = rows[0].value(), scales[1] = rows[1].value();
  }
};

}  // namespace te_attn::flash::sliced
