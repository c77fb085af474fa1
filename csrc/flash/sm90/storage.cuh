// The shared memory of every pass. What a pass does not use has length 0.
#pragma once

#include "flash/sm90/column_statistics.cuh"
#include "flash/sm90/mailbox.cuh"
#include "flash/sm90/tma.cuh"
#include "flash/sm90/widening.cuh"
#include "flash/sm90/work_queue.cuh"
#include "flash/tile/key_descales.cuh"
#include "flash/tile/score_gradient.cuh"
#include "flash/tile/shared_tile.cuh"

namespace te_attn::flash::sm90 {

// An array that may have no elements, which NVRTC would refuse. It then takes no room.
template <typename Element>
struct NoElements {
  TE_DEVICE Element& operator[](int) const { __builtin_unreachable(); }
};
template <typename Element, int kCount>
using Array = std::conditional_t<(kCount > 0), Element[larger(kCount, 1)], NoElements<Element>>;

template <typename Config>
struct Storage {
  static constexpr int kGroups = Config::kGroups, kColumns = Config::kColumns;
  static constexpr bool kTransposed = Config::kTransposed;

  static constexpr bool kHoldsSecond = Config::kFirstGradient;
  static constexpr int kDqColumns = smaller(Config::kHeadQk, kSlabColumns);

  static constexpr int kFirstColumns = Config::kHeadQk / (Config::kMultipliesBytes ? 2 : 1);

  using LoadedHeldFirst = SharedTile<kGroupRows, kFirstColumns>;
  // A forward's result may be wider than its 8-bit queries.
  using HeldFirst =
      SharedTile<kGroupRows,
                 larger(kFirstColumns,
                        is_forward(Config::kPass) && Config::kStoresByTma ? Config::kHeadV : 0)>;
  using HeldSecond = SharedTile<kGroupRows, Config::kHeadV>;
  using First = SharedTile<kColumns, kFirstColumns>;
  using Second = SharedTile<kColumns, Config::kHeadV>;
  // These two have a whole slab's width even in a pass with narrower tiles, which has none of them.
  using Bias = std::conditional_t<kTransposed, SharedTile<kColumns, Config::kRows>,
                                  SharedTile<Config::kRows, round_up(kColumns, kSlabColumns)>>;
  using Grads = SharedTile<kGroupRows, round_up(kColumns, kSlabColumns)>;

  HeldFirst held_first[Config::kHeldStages][kGroups];
  [[no_unique_address]] Array<HeldSecond[kGroups], kHoldsSecond * Config::kHeldStages> held_second;
  First first[Config::kFirstStages];
  [[no_unique_address]] Array<Second, Config::kSecondStages> second;
  [[no_unique_address]] Array<Bias, Config::kBiasStages> bias;
  [[no_unique_address]] Array<Grads[kGroups], 2 * Config::kSumsDq> grads;
  [[no_unique_address]] Array<float4[kDqColumns / 8][32], Config::kSumsDq * Config::kConsumerWarps>
      dq;
  [[no_unique_address]] Array<Ones, Config::kHasOnes> ones;
  [[no_unique_address]] Array<float[kGroupRows], Config::kSumsDq * Config::kHasOnes * kGroups>
      remainders;
  [[no_unique_address]] Array<Folding, Config::kFoldsStatistics> folding;
  [[no_unique_address]] Array<SharedStatistics<Config>, kTransposed * Config::kFirstStages>
      statistics;
  [[no_unique_address]] Array<KeyDescales, (Config::kEncoding == Encoding::kInt8) *
                                               Config::kFirstStages> key_descales;
  // For a lane's probabilities, and a factor for each of its rows.
  [[no_unique_address]] Array<Mailbox<sizeof(Operand<kColumns>) + 2 * sizeof(float)>,
                              Config::kValuesInKeys> mailbox;
  MappedRows result_rows[Config::kHeldStages][kGroups][2];  // where each held buffer's result goes

  WorkQueue<Config> works;
  Ring<Config::kHeldStages> held_ring[kGroups];
  StreamRing<Config::kWidensKeys, Config::kFirstStages> first_ring;
  StreamRing<Config::kWidensValues, larger(Config::kSecondStages, 1)> second_ring;
  [[no_unique_address]] std::conditional_t<Config::kCanStageBias,
                                           Ring<larger(Config::kBiasStages, 1)>, Absent> bias_ring;
  Ring<1> dq_ring[kGroups];
  // Published when a forward's first Q has landed, and released when its first V has.
  [[no_unique_address]] Array<Ring<1>, Config::kPass == Pass::kForward> start;

  // While the output takes the place of the values, its residual takes that of the keys.
  TE_DEVICE Second& out_residual(uint32_t tile) {
    static_assert(sizeof(Second) <= sizeof(First));
    return reinterpret_cast<Second&>(first[tile % Config::kFirstStages]);
  }

  // A tile of dq is two blocks of 64 queries and kDqColumns, side by side or one above the other.
  // Each group makes one.
  TE_DEVICE static int dq_query_slab(int group) { return kColumns == kSlabColumns ? 0 : group; }
  TE_DEVICE static int dq_head_slab(int group) { return kColumns == kSlabColumns ? group : 0; }

  TE_DEVICE void init_barriers() {
    constexpr int kReservedBytes = 1024;  // by the driver, for each block
    static_assert((sizeof(Storage) + kReservedBytes) * Config::kResidentBlocks <= 228 * 1024,
                  "more shared memory than Hopper has");
    works.init();
    if constexpr (Config::kHasOnes && Config::kPrecise)
      ones[0].template init<typename Config::Element>();
    if constexpr (Config::kFoldsStatistics) folding[0].init();
    for (int group = 0; group < kGroups; ++group) {
      // For dq, each group reads the other's keys as well.
      held_ring[group].init(Config::kSumsDq ? Config::kConsumerWarps : kGroupWarps);
      if (Config::kSumsDq) dq_ring[group].init(1, kGroupWarps);
    }
    if constexpr (Config::kPass == Pass::kForward) start[0].init(1);
    first_ring.init(Config::kConsumerWarps);
    second_ring.init(Config::kConsumerWarps);
    if constexpr (Config::kValuesInKeys) mailbox[0].init();
    if constexpr (Config::kCanStageBias) bias_ring.init(Config::kConsumerWarps);
  }
};

}  // namespace te_attn::flash::sm90
