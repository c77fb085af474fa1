// What a kernel of either family knows at compile time.
#pragma once

#include <type_traits>

#include "flash/params.h"
#include "flash/pass.h"
#include "flash/tile/fragment.cuh"

namespace te_attn::flash {

template <typename ElementType, int kQk, int kV>
struct Heads {
  using Element = ElementType;
  static constexpr int kHeadQk = kQk, kHeadV = kV;
};

template <typename HeadSizes, typename Features, Pass kWhich, int kTileRows, int kTileColumns>
struct TileConfig : HeadSizes, Features {
  static constexpr Pass kPass = kWhich;
  static constexpr int kRows = kTileRows, kColumns = kTileColumns;
  static constexpr bool kTransposed = rows_are_keys(kPass);
  static constexpr bool kHoles = Features::may_have(kMasks);
  static constexpr bool kGeneral = Features::may_have(kRare);
  static constexpr bool kStoresByTma = false, kFoldsStatistics = false, kSkipsRowMax = false;
  static constexpr bool kPrecise = false, kJoinsParts = false, kHasOnes = false,
                        kHasFunction = false;
  static constexpr int kGroups = 1, kBiasStages = 0;
  static constexpr int kResidentBlocks = 1;  // on a multiprocessor, if they are persistent
  static constexpr Encoding kEncoding = Encoding::kWide;
  static constexpr bool kMultipliesBytes = false, kWidensKeys = false, kWidensValues = false;
  using Probability = typename HeadSizes::Element;  // what the forward's P V runs in

  // A backward pass holds two operands and streams two: the first of each pair has q's head size
  // and the second v's. Each gradient has the shape of the held operand that it belongs to.
  static constexpr bool kFirstGradient = kPass == Pass::kDq || makes_dk(kPass);
  static constexpr bool kSecondGradient = makes_dv(kPass);
  static constexpr bool kSumsDq = sums_dq(kPass), kAlsoMakesDq = also_makes_dq(kPass);
  static constexpr bool kIsWhole = kPass == Pass::kWholeBackward;
  static constexpr bool kMayBePrecise = !kAlsoMakesDq;
  static constexpr bool kSplitsColumns = kPass == Pass::kDecode || (kTransposed && !kIsWhole);

  static_assert(kColumns % 16 == 0, "a product consumes 16 columns at a time");
  static_assert(!kHoles || 128 % kColumns == 0, "tiles must not straddle mask words");
};

// The same kernel, with the corrections that docs/precision.md describes.
template <typename Config>
struct Precise : Config {
  static constexpr bool kPrecise = true;
};

// A precise forward that is batch-invariant as well. Only some kernels can sum their rows on the
// tensor cores, which add in another order, so here none does.
template <typename Config>
struct InvariantPrecise : Config {
  static constexpr bool kPrecise = true, kHasOnes = false;
};

}  // namespace te_attn::flash
