// The shape of a forward that reads 8-bit operands. P V always runs in 16 bits: the 8-bit
// accumulator drifts on long rows, and 8-bit probabilities would be the largest error.
#pragma once

#include "flash/sm90/forward.cuh"

namespace te_attn::flash::sm90 {

template <Encoding kStored, typename HeadSizes, typename Features, Pass kPass, int kGroups,
          int kColumns, typename Buffers>
struct EightBitConfig : Config<HeadSizes, Features, kPass, kGroups, kColumns, Buffers> {
  static constexpr Encoding kEncoding = kStored;
  static constexpr bool kWidensKeys = kEncoding == Encoding::kE4m3Cache;
  static constexpr bool kWidensValues = kEncoding != Encoding::kInt8;
  static constexpr bool kMultipliesBytes = !kWidensKeys;
  using Probability = std::conditional_t<kWidensValues, __half, typename HeadSizes::Element>;

  static constexpr bool kSkipsRowMax = !Features::may_have(kRare);
  static_assert(kGroups <= 2, "more would leave no registers for a group that widens");
  static constexpr int kHelpingGroups = kWidensValues ? 2 : 1;
  static constexpr int kAllGroups = kGroups + kHelpingGroups, kThreads = kAllGroups * kGroupThreads;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : 240;
  // The producer and the widener share what is left.
  static constexpr int kProducerRegisters =
      (512 / kAllGroups / 8 * 8 * kAllGroups - kGroups * kConsumerRegisters) / kHelpingGroups / 8 *
      8;
};

}  // namespace te_attn::flash::sm90
