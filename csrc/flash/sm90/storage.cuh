// The shared memory of every pass. What a pass does not use has length 0.
#pragma once

#include "flash/sm90/work_queue.cuh"
#include "flash/tile/score_gradient.cuh"
#include "flash/tile/shared_tile.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
struct Storage {
  static constexpr int kGroups = Config::kGroups, kColumns = Config::kColumns;
  static constexpr bool kTransposed = Config::kTransposed;

  using HeldFirst = SharedTile<kGroupRows, Config::kHeadQk>;
  using HeldSecond = SharedTile<kGroupRows, Config::kHeadV>;
  using First = SharedTile<kColumns, Config::kHeadQk>;
  using Second = SharedTile<kColumns, Config::kHeadV>;
  // These two have a whole slab's width even in a pass with narrower tiles, which has none of them.
  using Bias = std::conditional_t<kTransposed, SharedTile<kColumns, Config::kRows>,
                                  SharedTile<Config::kRows, round_up(kColumns, kSlabColumns)>>;
  using Grads = SharedTile<kGroupRows, round_up(kColumns, kSlabColumns)>;

  HeldFirst held_first[Config::kHeldStages][kGroups];
  HeldSecond held_second[Config::kFirstGradient ? Config::kHeldStages : 0][kGroups];
  First first[Config::kFirstStages];
  Second second[Config::kSecondStages];
  Bias bias[Config::kBiasStages];
  Grads grads[Config::kSumsDq ? 2 : 0][kGroups];
  float4 dq[Config::kSumsDq ? Config::kConsumerWarps : 0][kSlabColumns / 8][32];
  ColumnStatistics<Config> statistics[kTransposed ? Config::kFirstStages : 0];

  WorkQueue<Config> works;
  Ring<Config::kHeldStages> held_ring[kGroups];
  Ring<Config::kFirstStages> first_ring;  // of the statistics too
  Ring<Config::kSecondStages> second_ring;
  Ring<larger(Config::kBiasStages, 1)> bias_ring;
  Barrier grads_stored[kGroups][2];

  TE_DEVICE void init_barriers() {
    static_assert(sizeof(Storage) <= 227 * 1024, "more shared memory than Hopper has");
    works.init();
    for (int group = 0; group < kGroups; ++group) {
      // For dq, each group reads the other's keys as well.
      held_ring[group].init(Config::kSumsDq ? Config::kConsumerWarps : kGroupWarps);
      for (Barrier& barrier : grads_stored[group]) barrier.init(kGroupWarps);
    }
    first_ring.init(Config::kConsumerWarps);
    second_ring.init(Config::kConsumerWarps);
    bias_ring.init(Config::kConsumerWarps);
  }
};

}  // namespace te_attn::flash::sm90
