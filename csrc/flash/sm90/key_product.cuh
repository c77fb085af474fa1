// The forward's Q K^T for one tile, in each encoding. An 8-bit product sums one head's channels and
// no more, which the tensor cores' short accumulator can hold.
#pragma once

#include "flash/sm90/products.cuh"
#include "flash/tile/score_tile.cuh"

namespace te_attn::flash::sm90 {

// clang-format off
#define TE_INTEGERS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define TE_INTEGERS_8(i) TE_INTEGERS_4(i), TE_INTEGERS_4(i + 4)
#define TE_INTEGERS_16(i) TE_INTEGERS_8(i), TE_INTEGERS_8(i + 8)
#define TE_INTEGERS_32(i) TE_INTEGERS_16(i), TE_INTEGERS_16(i + 16)
#define TE_INTEGERS_40(i) TE_INTEGERS_32(i), TE_INTEGERS_8(i + 32)
#define TE_INTEGERS_48(i) TE_INTEGERS_32(i), TE_INTEGERS_16(i + 32)
#define TE_INTEGERS_64(i) TE_INTEGERS_32(i), TE_INTEGERS_32(i + 32)

// sums (+)= left * right^T, over 32 bytes of each row.
#define TE_DEFINE_WGMMA_8_BIT(Sum, SUMS, types, signs, width, count, n1, n2)                 \
  TE_DEVICE void wgmma_8_bit(Sum (&sums)[count], uint64_t left, uint64_t right, bool adds) { \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #count ", 0;"                      \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k32." types                     \
                 " {" TE_NAMES_##count "}, %" #n1 ", %" #n2 ", adds" signs "; }"             \
                 : SUMS##_##count(0) : "r"(static_cast<int>(adds)), "l"(left), "l"(right));  \
  }
#define TE_DEFINE_BOTH(...)                                            \
  TE_DEFINE_WGMMA_8_BIT(float, TE_SUMS, "f32.e4m3.e4m3", ", 1, 1", __VA_ARGS__) \
  TE_DEFINE_WGMMA_8_BIT(uint32_t, TE_INTEGERS, "s32.s8.s8", "", __VA_ARGS__)
// clang-format on

TE_DEFINE_BOTH(64, 32, 33, 34)
TE_DEFINE_BOTH(80, 40, 41, 42)
TE_DEFINE_BOTH(96, 48, 49, 50)
TE_DEFINE_BOTH(128, 64, 65, 66)

template <typename Sums, typename Queries, typename Keys>
TE_DEVICE void multiply_in_8_bits(Sums& sums, const Queries& queries, const Keys& keys) {
  const Descriptor<Queries> left(queries);
  const Descriptor<Keys> right(keys);
  begin_product();
  TE_UNROLL
  for (int summed = 0; summed < Keys::kColumns; summed += 16) {
    wgmma_8_bit(sums, left.at(0, summed), right.at(0, summed), summed > 0);
  }
  end_product();
}

// What a lane's two rows' sums are multiplied by, and what is then added. It lasts for a work.
template <typename Config>
struct RowDescales {
  float factor[2] = {1, 1}, offset[2] = {0, 0};

  TE_DEVICE RowDescales(const Params& params, const Work& work, const LaneRows& rows) {
    if constexpr (Config::kEncoding == Encoding::kInt8) {  // support/quantize.cu describes these
      const float2* pairs = params.inputs.q_descale.at<float2>(work.rows.entry, work.head);
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const bool is_real = rows.index[half] < work.rows.real.end;
        const float2 pair = is_real ? pairs[work.rows.start + rows.index[half]] : float2{};
        factor[half] = pair.x, offset[half] = pair.y;
      }
    } else if constexpr (Config::kEncoding != Encoding::kWide) {
      factor[0] = factor[1] = work.product_descale;
    }
  }
};

// The product of the true values is sum * factor + offset. The softmax may fold that into its own
// multiply-add, or else take `descaled()`.
template <typename Config>
class KeyProduct {
  using Products = Fragment<Config::kColumns>;
  static constexpr bool kIsInt8 = Config::kEncoding == Encoding::kInt8;

 public:
  TE_DEVICE explicit KeyProduct(const RowDescales<Config>& rows) : rows_(rows) {}

  template <typename Storage, typename Queries>
  TE_DEVICE void start(const Queries& queries, const Storage& shared, int stage) {
    if constexpr (kIsInt8) {
      multiply_in_8_bits(integers_, queries, shared.first[stage]);
      keys_ = *reinterpret_cast<const float2*>(shared.key_descales[stage].of_key + lane_column());
    } else if constexpr (Config::kMultipliesBytes) {
      multiply_in_8_bits(sums_.value, queries, shared.first[stage]);
    } else {
      multiply_by_transpose<typename Config::Element>(sums_, queries, shared.first[stage]);
    }
  }

  // One later product may run on.
  TE_DEVICE void await() {
    if constexpr (kIsInt8) {
      await_products<1>();
      TE_UNROLL
      for (int i = 0; i < Products::kSize; ++i) {
        pin_register(integers_[i]);
        sums_.value[i] = static_cast<int>(integers_[i]);
      }
    } else {
      await_products<1>(sums_);
    }
  }

  TE_DEVICE float sum(int half, int column) const { return sums_.at(half, column); }
  TE_DEVICE float factor(int half, int column) const {
    return kIsInt8 ? rows_.factor[half] * (column % 2 ? keys_.y : keys_.x) : rows_.factor[half];
  }
  TE_DEVICE float offset(int half, int) const { return rows_.offset[half]; }

  TE_DEVICE Products descaled() const {
    Products products = sums_;
    if constexpr (Config::kEncoding != Encoding::kWide) {
      products.for_each([&](float& product, int half, int column) {
        product = fmaf(product, factor(half, column), offset(half, column));
      });
    }
    return products;
  }

 private:
  const RowDescales<Config>& rows_;
  float2 keys_;  // the descales of this lane's even and odd keys
  uint32_t integers_[Products::kSize];
  Products sums_;
};

}  // namespace te_attn::flash::sm90
