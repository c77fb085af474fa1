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

  TE_DEVICE void produce(const Params& params) {
    if (!elect_one_lane()) return;
    uint32_t index = blockIdx.x;
    for (uint32_t item = 0;; ++item) {
      Barrier& published = ring_.acquire(item);
      Work& work = works_[ring_.stage_of(item)];
      describe_work<Config>(params, place_of(params, index), work);
      published.arrive();
      if (!work.exists()) return;
      int* counter = params.schedule.next_work;
      // Taking works far ahead hides latency when they are short, and spoils the balance when long.
      const bool is_long = work.visited.end - work.visited.begin > kShortWork * Config::kColumns;
      if (counter && is_long && item > 0) ring_.wait_until_released(item - 1);
      index = gridDim.x + (counter ? atomicAdd(counter, 1) : index);
    }
  }

 private:
  static constexpr int kSlots = 4, kShortWork = 3;

  Ring<kSlots> ring_;
  Work works_[kSlots];
};

}  // namespace te_attn::flash::sm90
