// The tensor cores as every GPU from sm80 up has them. A held operand lives in registers, so even
// the widest float32 head fits 99 KB of shared memory.
#pragma once

#include "flash/sliced/split.cuh"
#include "flash/sm80/mma.cuh"

namespace te_attn::flash::sliced {

struct WarpCores {
  static constexpr bool kNeedsHopper = false;
  static constexpr int kPieceColumns = 32;  // that are enough to keep them busy

  TE_DEVICE static void publish_shared_memory() {}

  // Finishes the writes to an operand, before `run` reads it.
  template <int kColumns>
  TE_DEVICE static void settle(Operand<kColumns>&) {}

  // Calls `multiply`, whose products add to `sums` or start from zero, and waits for them.
  // `meanwhile` is other work, for tensor cores that run in the background.
  template <int kWidth, typename Multiply, typename Meanwhile>
  TE_DEVICE static void run(Fragment<kWidth>&, Multiply multiply, Meanwhile meanwhile) {
    meanwhile();
    multiply();
  }

  // sums (+)= left * the columns of `right` from `first` on.
  template <typename Part, int kWidth, typename Right>
  TE_DEVICE static void multiply(Fragment<kWidth>& sums, Operand<Right::kRows>& left,
                                 const Right& right, int first, bool adds) {
    multiply_steps<Part, true>(sums, left, right, first, adds);
  }

  // A team's slice of the rows that stay for the whole work.
  template <typename Config, int kWidth>
  class Held {
    using Element = typename Config::Element;

   public:
    struct Storage {};
    TE_DEVICE explicit Held(Storage&) {}

    template <typename RowAt>
    TE_DEVICE void start_copying(const Tensor& tensor, RowAt row_at) {
      const int first = Config::slice() * kWidth + lane_column();
      Rounded<Element, kWidth> values;
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Element* row = row_at(Config::strip_row() + lane_row() + 8 * half);
        const int width = row ? tensor.size[3] - first : 0;
        TE_UNROLL
        for (int offset = 0; offset < kWidth; offset += 8) {
          using Pair = std::conditional_t<Config::kIsSplit, float2, uint32_t>;
          const Pair pair =
              offset < width ? *reinterpret_cast<const Pair*>(row + first + offset) : Pair{};
          if constexpr (Config::kIsSplit) {
            values.at(half, offset) = pair.x, values.at(half, offset + 1) = pair.y;
          } else {
            values.step[offset / 16][offset / 8 % 2 * 2 + half] = pair;
          }
        }
      }
      if constexpr (Config::kIsSplit) {
        rows_ = SplitOperand<kWidth>(values);
      } else {
        rows_.parts[kHigh] = values;
      }
    }
    TE_DEVICE void split_in_place() {}
    TE_DEVICE float scale(int half) const { return rows_.scales[half]; }

    // sums (+)= one of this operand's parts * right^T
    template <typename Right>
    TE_DEVICE void times_transpose(Fragment<Right::kRows>& sums, int part, const Right& right,
                                   bool adds) const {
      multiply_steps<typename Config::Part, false>(sums, rows_.parts[part], right, 0, adds);
    }

   private:
    SplitOperand<kWidth> rows_;
  };

 private:
  template <typename Part, bool kSumsRows, int kWidth, int kDepth, typename Right>
  TE_DEVICE static void multiply_steps(Fragment<kWidth>& sums, const Operand<kDepth>& left,
                                       const Right& right, int first, bool adds) {
    Fragment<kWidth> strip[1] = {adds ? sums : Fragment<kWidth>{}};
    TE_UNROLL
    for (int step = 0; step < kDepth / 16; ++step) {
      sm80::multiply_step<Part, kSumsRows>(
          strip, [&](int) -> auto& { return left.step[step]; }, right, 16 * step, first);
    }
    sums = strip[0];
  }
};

}  // namespace te_attn::flash::sliced
