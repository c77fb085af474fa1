// Works, as one producer warp hands them to the rest of the block. A description stays in shared
// memory until every warp has released it, which spares them the registers.
#pragma once

#include "flash/sm90/sync.cuh"
#include "flash/tile/work.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
class WorkQueue {
 public:
  TE_DEVICE void init() {
    ring_.init(Config::kThreads / 32 - 1 - Config::kRoundsDq);
    nearly_done_.init(1);
    has_run_out_ = has_given_up_betting_ = false;
  }

  TE_DEVICE const Work& at(uint32_t item) const { return works_[ring_.stage_of(item)]; }
  TE_DEVICE const Work& wait(uint32_t item) const {
    ring_.wait(item);
    return at(item);
  }
  TE_DEVICE void release(uint32_t item) { ring_.release(item); }

  // Whether the last work has been handed out, for a warp that takes none itself.
  TE_DEVICE bool has_run_out() const { return warp_uniform<int>(has_run_out_); }

  // After this, a forward's groups screen the scores of all their later works.
  TE_DEVICE void give_up_betting() { has_given_up_betting_ = true; }
  TE_DEVICE bool has_given_up_betting() const { return has_given_up_betting_; }

  // Calls visit(work, item) for each of this block's works.
  template <typename Visit>
  TE_DEVICE void for_each(Visit visit) {
    for (uint32_t item = 0; wait(item).exists(); ++item) {
      visit(at(item), item);
      release(item);
    }
  }

  // The next work is taken when this many of the current one's tiles are left to load. That hides
  // the latency, and taking it sooner would spoil the balance among blocks.
  static constexpr int kLookahead = 4;

  // Whether the warp that loads this work's tiles must call announce_end(), once. A single tile is
  // too brief for that.
  TE_DEVICE static bool awaits_end(const Params& params, const Work& work) {
    return params.schedule.next_work && work.visited.end - work.visited.begin > Config::kColumns;
  }
  TE_DEVICE void announce_end() { nearly_done_.arrive_warp(); }

  // Run by a whole warp, which calls visit(work, item) after it has published each. Even the first
  // work comes from the counter, so a block that finds no free multiprocessor until the end holds
  // nothing up.
  template <typename Visit>
  TE_DEVICE void produce(const Params& params, Visit visit) {
    int* counter = params.schedule.next_work;
    for (uint32_t item = 0, ends = 0;; ++item) {
      ring_.acquire(item);
      // Long works come first, so every other round of a fixed stride goes backwards.
      uint32_t index = item * gridDim.x + (item % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (counter && lane_index() == 0) index = atomicAdd(counter, 1);
      Work& work = works_[ring_.stage_of(item)];
      describe(params, index, work);
      ring_.publish(item);
      if (!work.exists()) break;
      visit(work, item);
      if (awaits_end(params, work)) nearly_done_.wait(ends++ % 2);
    }
    if (Config::kRoundsDq) has_run_out_ = true;
  }

 private:
  TE_DEVICE void describe(const Params& params, uint32_t index, Work& work) const {
    const auto on_lanes = [](int count, auto step) {
      if (lane_index() < count) step(lane_index());
      __syncwarp();
    };
    on_lanes(1, [&](int) {
      describe_place<Config>(params, place_of<Config::kHoles>(params, index), work);
    });
    if (!work.exists()) return;
    on_lanes(2, [&](int lane) {
      (lane ? work.columns : work.rows) = side_of(params, work.batch, lane != Config::kTransposed);
    });
    on_lanes(1, [&](int) { describe_columns<Config>(params, work); });
    on_lanes(Config::kGroups, [&](int lane) { describe_group<Config>(params, work, lane); });
  }

  // A forward holds a work until the next is under way.
  static constexpr int kSlots = is_forward(Config::kPass) ? 4 : 3;

  Ring<kSlots> ring_;
  Barrier nearly_done_;
  volatile bool has_run_out_;
  volatile bool has_given_up_betting_;
  Work works_[kSlots];
};

}  // namespace te_attn::flash::sm90
