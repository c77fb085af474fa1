// Works, as one producer warp hands them to the rest of the block. A description stays in shared
// memory until every warp has released it, which spares them the registers.
#pragma once

#include "flash/sm90/sync.cuh"
#include "flash/tile/work.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
class WorkQueue {
 public:
  TE_DEVICE void init() { ring_.init(Config::kConsumerWarps + kGroupWarps - 1); }

  TE_DEVICE const Work& at(uint32_t item) const { return works_[ring_.stage_of(item)]; }
  TE_DEVICE const Work& wait(uint32_t item) const {
    ring_.wait(item);
    return at(item);
  }
  TE_DEVICE void release(uint32_t item) { ring_.release(item); }

  // Calls visit(work, item) for each of this block's works.
  template <typename Visit>
  TE_DEVICE void for_each(Visit visit) {
    for (uint32_t item = 0; wait(item).exists(); ++item) {
      visit(at(item), item);
      release(item);
    }
  }

  // Run by a whole warp.
  TE_DEVICE void produce(const Params& params) {
    uint32_t index = blockIdx.x;
    for (uint32_t item = 0;; ++item) {
      ring_.acquire(item);
      Work& work = works_[ring_.stage_of(item)];
      describe(params, index, work);
      ring_.publish(item);
      if (!work.exists()) return;
      int* counter = params.schedule.next_work;
      // Taking works far ahead hides latency when they are short, and spoils the balance when long.
      const bool is_long = work.visited.end - work.visited.begin > kShortWork * Config::kColumns;
      if (counter && is_long && item > 0) ring_.wait_until_released(item - 1);
      if (lane_index() == 0) index = gridDim.x + (counter ? atomicAdd(counter, 1) : index);
    }
  }

 private:
  TE_DEVICE static void describe(const Params& params, uint32_t index, Work& work) {
    const auto on_lanes = [](int count, auto step) {
      if (lane_index() < count) step(lane_index());
      __syncwarp();
    };
    on_lanes(1, [&](int) { describe_place<Config>(params, place_of(params, index), work); });
    if (!work.exists()) return;
    on_lanes(2, [&](int lane) {
      (lane ? work.columns : work.rows) = side_of(params, work.batch, lane != Config::kTransposed);
    });
    on_lanes(1, [&](int) { describe_columns<Config>(params, work); });
    on_lanes(Config::kGroups, [&](int lane) { describe_group<Config>(params, work, lane); });
  }

  // A forward holds a work until the next is under way.
  static constexpr int kSlots = Config::kPass == Pass::kForward ? 4 : 3, kShortWork = 3;

  Ring<kSlots> ring_;
  Work works_[kSlots];
};

}  // namespace te_attn::flash::sm90
