// The loading warpgroup of every pass. Each warp runs a loop of its own, so that none waits behind
// another's buffer.
#pragma once

#include "flash/sm90/staged_bias.cuh"
#include "flash/sm90/storage.cuh"
#include "flash/sm90/tma.cuh"
#include "flash/tile/operand_pair.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
class Producer {
  using Shared = Storage<Config>;
  static constexpr bool kTransposed = Config::kTransposed;

 public:
  TE_DEVICE Producer(const Params& params, const TensorMaps& maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  TE_DEVICE void run(int warp) {
    if (warp == 0) {
      shared_.works.produce(params_);
    } else if (warp == 1) {
      run_held();
    } else if (warp == 2) {
      for_each_tile([&](const Tile& tile) {
        load_first(tile);
        if constexpr (Config::kCanStageBias) load_bias(tile);
      });
    } else {
      for_each_tile([&](const Tile& tile) {
        if constexpr (!Config::kStreamsPairs) load_second(tile);
        if constexpr (Config::kSumsDq) add_dq(tile);
      });
    }
  }

 private:
  struct Tile {
    const Work& work;
    int head, column;
    uint32_t number;  // among this block's streamed tiles
  };

  template <typename Visit>
  TE_DEVICE void for_each_tile(Visit visit) {
    uint32_t number = 0;
    shared_.works.for_each([&](const Work& work, uint32_t) {
      const int heads = kTransposed ? params_.schedule.heads_per_work : 1;
      for (int head = work.head; head < work.head + heads; ++head) {
        TileWalk<Config> walk(params_, work, head);
        if (Config::kPass == Pass::kForward) walk.at_least_one_tile();
        for (; !walk.done(); walk.advance()) visit({work, head, walk.column(), number++});
      }
    });
  }

  TE_DEVICE void run_held() {
    uint32_t count = 0;
    shared_.works.for_each([&](const Work& work, uint32_t item) {
      // With one buffer the consumers wait for this load, so it had better come from L2.
      if (Config::kHeldStages == 1 && item > 0 && elect_one_lane()) prefetch_held(work);
      if constexpr (Config::kPass == Pass::kDq) prefetch_forward_results(work);
      TE_NO_UNROLL
      for (int group = 0; group < Config::kGroups; ++group) {
        Barrier& landed = reclaim_held(item, group);
        if (elect_one_lane()) load_held(work, item % Config::kHeldStages, group, landed);
      }
      count = item + 1;
    });
    if constexpr (Config::kStoresByTma) {
      TE_NO_UNROLL
      for (int i = 0; i < Config::kHeldStages * Config::kGroups; ++i) {
        reclaim_held(count + i / Config::kGroups, i % Config::kGroups);
      }
    }
  }

  // Waits for the buffer that a work will use, and writes out the result that was left in it.
  TE_DEVICE Barrier& reclaim_held(uint32_t item, int group) {
    Barrier& landed = shared_.held_ring[group].acquire(item);
    if constexpr (Config::kStoresByTma) {
      if (item >= Config::kHeldStages && elect_one_lane()) {
        const int stage = item % Config::kHeldStages;
        const MappedRows* rows = shared_.result_rows[stage][group];
        fence_async_proxy();
        rows[0].start_storing(shared_.held_first[stage][group], maps_.first_result);
        if constexpr (Config::kSecondGradient) {
          rows[1].start_storing(shared_.held_second[stage][group], maps_.second_result);
        }
        await_departures();
      }
      __syncwarp();
    }
    return landed;
  }

  TE_DEVICE MappedRows held_rows(const Tensor& tensor, const Work& work, int group) const {
    return {tensor, work.rows, kTransposed ? work.kv_head : work.head,
            work.row + group * kGroupRows};
  }

  TE_DEVICE void prefetch_held(const Work& work) const {
    const OperandPair held = operand_pair<kTransposed>(params_);
    TE_NO_UNROLL
    for (int group = 0; group < Config::kGroups; ++group) {
      held_rows(held.first, work, group).template prefetch<Config::kHeadQk>(maps_.held_first);
      if constexpr (Shared::kHoldsSecond) {
        held_rows(held.second, work, group).template prefetch<Config::kHeadV>(maps_.held_second);
      }
    }
  }

  // The consumers read these themselves, for the rows' statistics.
  TE_DEVICE void prefetch_forward_results(const Work& work) const {
    const int row = work.row + lane_index() * (Config::kRows / 32);
    if (row < work.rows.real.end) {
      prefetch_to_l2(work.rows.statistic_of(params_.outputs.lse, row, work.head));
    }
    if (!elect_one_lane()) return;
    TE_NO_UNROLL
    for (int group = 0; group < Config::kGroups; ++group) {
      held_rows(params_.outputs.out, work, group).template prefetch<Config::kHeadV>(maps_.out);
    }
  }

  TE_DEVICE void load_held(const Work& work, int stage, int group, Barrier& landed) {
    const OperandPair held = operand_pair<kTransposed>(params_);
    const int row = work.row + group * kGroupRows;
    landed.arrive_expecting(Shared::HeldFirst::kBytes +
                            Shared::kHoldsSecond * Shared::HeldSecond::kBytes);
    held_rows(held.first, work, group)
        .copy_to(shared_.held_first[stage][group], maps_.held_first, landed);
    if constexpr (Shared::kHoldsSecond) {
      held_rows(held.second, work, group)
          .copy_to(shared_.held_second[stage][group], maps_.held_second, landed);
    }
    if constexpr (Config::kStoresByTma) {
      const OperandPair results = result_pair(params_, Config::kPass);
      MappedRows* rows = shared_.result_rows[stage][group];
      rows[0] = {results.first, work.rows, work.part, row};
      if (Config::kSecondGradient) rows[1] = {results.second, work.rows, work.part, row};
    }
  }

  TE_DEVICE int statistics_bytes() const {
    return (2 + Config::has(kBias, params_.features)) * Config::kColumns * sizeof(float);
  }

  TE_DEVICE void load_statistics(SharedStatistics<Config>& target, const Tile& tile,
                                 Barrier& landed) const {
    constexpr int kBytes = sizeof(target.shifts);
    const QueryScratch& scratch = params_.queries;
    const int64_t index = scratch_index(params_, tile.work, tile.head, tile.column);
    copy_bytes(target.shifts, scratch.shift + index, kBytes, landed);
    copy_bytes(target.deltas, scratch.delta + index, kBytes, landed);
    if (Config::has(kBias, params_.features)) {
      copy_bytes(target.bases, scratch.base + index, kBytes, landed);
    }
  }

  TE_DEVICE MappedRows streamed_rows(const Tensor& tensor, const Tile& tile) const {
    return {tensor, tile.work.columns, kTransposed ? tile.head : tile.work.kv_head, tile.column};
  }

  // Addresses are worked out before the wait, which leaves the least between it and the copy.
  TE_DEVICE void load_first(const Tile& tile) {
    const OperandPair streamed = operand_pair<!kTransposed>(params_);
    const MappedRows first = streamed_rows(streamed.first, tile);
    const MappedRows second = streamed_rows(streamed.second, tile);
    const int stage = tile.number % Config::kFirstStages;
    Barrier& landed = shared_.first_ring.acquire(tile.number);
    if (!elect_one_lane()) return;
    landed.arrive_expecting(Shared::First::kBytes + Config::kStreamsPairs * Shared::Second::kBytes +
                            kTransposed * statistics_bytes());
    first.copy_to(shared_.first[stage], maps_.first, landed);
    if constexpr (Config::kStreamsPairs)
      second.copy_to(shared_.second[stage], maps_.second, landed);
    if constexpr (kTransposed) load_statistics(shared_.statistics[stage], tile, landed);
  }

  TE_DEVICE void load_second(const Tile& tile) {
    const MappedRows rows = streamed_rows(operand_pair<!kTransposed>(params_).second, tile);
    Barrier& landed = shared_.second_ring.acquire(tile.number);
    if (!elect_one_lane()) return;
    landed.arrive_expecting(Shared::Second::kBytes);
    rows.copy_to(shared_.second[tile.number % Config::kSecondStages], maps_.second, landed);
  }

  TE_DEVICE void load_bias(const Tile& tile) {
    if (!params_.stages_bias) return;
    const int row = tile.work.row;
    StagedBias<Config, Shared>(params_, shared_)
        .load(tile.number, maps_.bias, tile.work.batch, tile.head, kTransposed ? tile.column : row,
              kTransposed ? row : tile.column);
  }

  TE_DEVICE void add_dq(const Tile& tile) {
    const int64_t index = scratch_index(params_, tile.work, tile.head, tile.column);
    TE_NO_UNROLL
    for (int group = 0; group < Config::kGroups; ++group) {
      float* sums = dq_sums_at(params_, index + Shared::dq_query_slab(group) * kGroupRows,
                               Shared::dq_head_slab(group) * kSlabColumns);
      shared_.dq_ring[group].wait(tile.number);
      if (elect_one_lane()) {
        fence_async_proxy();
        TE_UNROLL
        for (int warp = 0; warp < kGroupWarps; ++warp) {
          const auto& strip = shared_.dq[group * kGroupWarps + warp];
          start_adding_to_global(sums + warp * 16 * Config::kHeadQk, strip, sizeof(strip));
        }
        await_departures();
      }
      shared_.dq_ring[group].release(tile.number);
    }
  }

  const Params& params_;
  const TensorMaps& maps_;
  Shared& shared_;
};

}  // namespace te_attn::flash::sm90
