// The shape of an sm90 kernel: a persistent block whose first warpgroup loads, and whose others
// compute 64 rows each.
#pragma once

#include "flash/sm90/sync.cuh"
#include "flash/tile/config.cuh"

namespace te_attn::flash::sm90 {

// How many buffers each operand has. A pass holds Q and streams K first and V second, or, when its
// rows are keys, holds K and V and streams Q first and dO second.
template <int kHeld, int kFirst, int kSecond, int kBias = 0>
struct Stages {
  static constexpr int kHeldStages = kHeld, kFirstStages = kFirst, kSecondStages = kSecond;
  static constexpr int kBiasStages = kBias;
  static constexpr bool kMayFold = true;
  static constexpr int kResidentBlocks = 1;
};

// The same buffers, for each of several blocks on a multiprocessor. On short sequences a warp
// mostly waits for its own last instruction, and other blocks fill those gaps.
template <int kBlocks, typename Buffers>
struct Resident : Buffers {
  static constexpr int kResidentBlocks = kBlocks;
};

// The same buffers, with plain statistics: folded ones are twice the size, and do not pay on short
// rows. The passes for dk and for dv of one call must agree on this.
template <typename Buffers>
struct Unfolded : Buffers {
  static constexpr bool kMayFold = false;
};

template <typename HeadSizes, typename Features, Pass kPass, int kGroupCount, int kColumns,
          typename Buffers, bool kIsPrecise = false>
struct Config : TileConfig<HeadSizes, Features, kPass, kGroupRows * kGroupCount, kColumns>,
                Buffers {
  static constexpr bool kPrecise = kIsPrecise;
  static constexpr int kGroups = kGroupCount, kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kConsumerWarps = kGroups * kGroupWarps;
  using Buffers::kBiasStages, Buffers::kResidentBlocks;
  static constexpr bool kCanStageBias = Buffers::kBiasStages > 0;
  // A result replaces the held operand, and the producer writes it out. With one buffer the next
  // load would wait for that, so the consumers write their results themselves.
  static constexpr bool kStoresByTma = Buffers::kHeldStages > 1 && kPass != Pass::kDecode;
  static constexpr bool kServesOnlyMasks = !(Features::kServed & ~kMasks);
  // The tensor cores can subtract a query's statistics only if nothing must come before that.
  static constexpr bool kFoldsStatistics =
      rows_are_keys(kPass) && kServesOnlyMasks && Buffers::kMayFold;
  // To sum dq precisely takes a little more shared memory, which a second held buffer would leave
  // no room for. Some forwards have no registers to spare.
  static constexpr bool kMayBePrecise =
      sums_dq(kPass)
          ? (Buffers::kHeldStages == 1 || HeadSizes::kHeadQk < 64) && !Features::may_have(kBias)
          : !(kResidentBlocks > 1 && HeadSizes::kHeadQk == 64) &&
                !(kGroups == 3 && HeadSizes::kHeadQk == 128);
  // The tensor cores sum a row by multiplying it with a tile of ones (kHasOnes). A precise kernel
  // must fit the ordinary kernel's shared memory, which at head size 128 a forward fills. There,
  // the tile takes the place of one buffer for Q.
  static constexpr bool kTradesBufferForOnes = kIsPrecise && kPass == Pass::kForward &&
                                               kServesOnlyMasks && HeadSizes::kHeadQk == 128 &&
                                               Buffers::kHeldStages > 2;
  static constexpr int kHeldStages = Buffers::kHeldStages - kTradesBufferForOnes;
  // Whether a precise kernel has the tensor cores sum what was rounded, and so spares the softmax.
  static constexpr bool kHasOnes =
      sums_dq(kPass)
          ? kMayBePrecise
          : kTradesBufferForOnes ||
                (kServesOnlyMasks && (kPass == Pass::kForward || kPass == Pass::kDq) &&
                 (HeadSizes::kHeadQk == 64 || (HeadSizes::kHeadQk == 128 && kPass == Pass::kDq)));
  // With no buffers of their own, the values are the keys' first columns.
  static constexpr bool kValuesInKeys = Buffers::kSecondStages == 0;
  // A pass that makes dv has done with both streamed tiles at the same moment.
  static constexpr bool kStreamsPairs = makes_dv(kPass);
  static_assert(!kStreamsPairs || Buffers::kFirstStages == Buffers::kSecondStages);
  // Whether the forward's softmax skips the maxima. At the widest heads it is hidden anyway.
  static constexpr bool kSkipsRowMax = !Features::may_have(kRare) && HeadSizes::kHeadQk <= 256;
  // Whether a producer warp rounds dq. It takes registers from the consumers, which have none to
  // spare if they serve a feature or subtract the statistics themselves. To correct dq as well,
  // it would slow them by more than it saves.
  static constexpr bool kRoundsDq =
      sums_dq(kPass) && !Features::kServed && kFoldsStatistics && !kIsPrecise;
  // Offered 240, ptxas loads so far ahead in the widest one-pass tile that it spills. A decoding
  // kernel's producer has more addresses to work out.
  static constexpr bool kSparesRegisters = kRoundsDq || (sums_dq(kPass) && kColumns > 64) ||
                                           (kPass == Pass::kDecode && HeadSizes::kHeadV < 256);
  // A block starts with this many for one thread of each warpgroup, and then shares them out.
  static constexpr int kRegisters = 512 / kResidentBlocks / (kGroups + 1) / 8 * 8 * (kGroups + 1);
  static constexpr int kFewestProducerRegisters = 24;
  static constexpr int kConsumerRegisters = smaller(
      (kRegisters - kFewestProducerRegisters) / kGroups / 8 * 8, kSparesRegisters ? 232 : 240);
  static constexpr int kProducerRegisters = kRegisters - kGroups * kConsumerRegisters;

  // What being ready for features that a problem may not have does to a kernel's speed.
  static constexpr float kFeaturePace = Features::may_have(kRare)    ? 0.6f
                                        : Features::may_have(kMasks) ? 0.95f
                                                                     : 1;
};

}  // namespace te_attn::flash::sm90

namespace te_attn::flash {

// Being precise changes how this family shares out its registers and buffers.
template <typename HeadSizes, typename Features, Pass kPass, int kGroups, int kColumns,
          typename Buffers>
struct Precise<sm90::Config<HeadSizes, Features, kPass, kGroups, kColumns, Buffers>>
    : sm90::Config<HeadSizes, Features, kPass, kGroups, kColumns, Buffers, true> {};

}  // namespace te_attn::flash
