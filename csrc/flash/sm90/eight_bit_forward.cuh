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
  // Three consuming groups leave no registers for one that widens, so two loading warps do it.
  static constexpr int kWideningWarps = !kWidensValues ? 0 : kGroups == 3 ? 2 : kGroupWarps;
  static constexpr int kHelpingGroups = 1 + kWideningWarps / kGroupWarps;
  static constexpr int kAllGroups = kGroups + kHelpingGroups, kThreads = kAllGroups * kGroupThreads;
  static constexpr int kConsumerRegisters = kGroups == 3 ? 160 : kGroups == 2 ? 232 : 240;
  // The producer and the widener share what is left.
  static constexpr int kProducerRegisters =
      (512 / kAllGroups / 8 * 8 * kAllGroups - kGroups * kConsumerRegisters) / kHelpingGroups / 8 *
      8;
};

}  // namespace te_attn::flash::sm90
