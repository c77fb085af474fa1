// The loading warpgroup of every pass. Each warp runs a loop of its own, so that none waits behind
// another's buffer.
#pragma once

#include "flash/sm90/dq_rounder.cuh"
#include "flash/sm90/staged_bias.cuh"
#include "flash/sm90/storage.cuh"
#include "flash/sm90/tma.cuh"
#include "flash/tile/async_copy.cuh"
#include "flash/tile/operand_pair.cuh"
#include "flash/tile/pages.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
class Producer {
  using Shared = Storage<Config>;
  static constexpr bool kTransposed = Config::kTransposed;
  static constexpr bool kDecodes = Config::kPass == Pass::kDecode;
  // If every block filled all its buffers at once, what it needs first would arrive with the rest.
  // So a forward starts in steps: Q and K, then V and the next K, then all else.
  static constexpr bool kStartsInSteps = Config::kPass == Pass::kForward;
  static constexpr int kShortWork = 256;  // columns

 public:
  TE_DEVICE Producer(const Params& params, const TensorMaps& maps, Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  TE_DEVICE void run(int warp) {
    if constexpr (Config::kWidensValues) {
      if (warp >= kGroupWarps) return run_widener<Config>(params_, shared_, warp - kGroupWarps);
    }
    auto& works = shared_.works;
    // To free warp 1 for rounding dq, the scheduling warp loads the held operands as well.
    if (warp == 0) {
      if constexpr (Config::kRoundsDq) {
        run_held([&](auto visit) { works.produce(params_, visit); });
      } else {
        works.produce(params_, [](const Work&, uint32_t) {});
      }
    } else if (warp == 1) {
      if constexpr (Config::kRoundsDq) {
        DqRounder<Config>(params_, works).run();
      } else if constexpr (kDecodes) {
        run_packed_queries();
      } else {
        run_held([&](auto visit) { works.for_each(visit); });
      }
    } else if (warp == 2) {
      for_each_tile<true>([&](const Tile& tile) {
        load_first(tile);
        if constexpr (Config::kCanStageBias) load_bias(tile);
        if (kStartsInSteps && tile.number == 0) shared_.first_ring.wait(0);
      });
    } else {
      for_each_tile<false>([&](const Tile& tile) {
        const bool is_starting = kStartsInSteps && tile.number == 0;
        if (is_starting) shared_.start[0].wait(0);
        if constexpr (!Config::kStreamsPairs && !Config::kValuesInKeys) load_second(tile);
        if (is_starting) shared_.second_ring.wait(0), shared_.start[0].release(0);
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

  template <bool kIsFirstStream, typename Visit>
  TE_DEVICE void for_each_tile(Visit visit) {
    uint32_t number = 0;
    auto& works = shared_.works;
    works.for_each([&](const Work& work, uint32_t) {
      if constexpr (Config::kPass == Pass::kDq) {
        TE_NO_UNROLL
        for (int row = work.row; row < work.row + Config::kRows; row += Config::kColumns) {
          kIsFirstStream ? load_out_residual(work, row, number++) : load_out(work, row, number++);
        }
      }
      bool owes_end = kIsFirstStream && works.awaits_end(params_, work);
      const int last_head = work.head + (kTransposed ? params_.schedule.heads_per_work - 1 : 0);
      for (int head = work.head; head <= last_head; ++head) {
        TileWalk<Config> walk(params_, work, head);
        if (is_forward(Config::kPass)) walk.at_least_one_tile();
        for (; !walk.done(); walk.advance()) {
          if (owes_end && head == last_head && walk.tiles_left() < works.kLookahead) {
            works.announce_end();
            owes_end = false;
          }
          visit({work, head, walk.column(), number++});
        }
      }
      if (owes_end) works.announce_end();  // a mask hid the last tiles
      if (!kIsFirstStream && Config::kRoundsDq && elect_one_lane()) {
        announce_additions(params_, work);
      }
    });
  }

  // `for_each_work` calls its argument with each work and its number.
  template <typename ForEachWork>
  TE_DEVICE void run_held(ForEachWork for_each_work) {
    uint32_t count = 0;
    for_each_work([&](const Work& work, uint32_t item) {
      // With one buffer the consumers wait for this load, so it had better come from L2. Among
      // short works, memory sets the pace and a prefetch only adds to its load.
      const bool is_long = work.visited.end - work.visited.begin > kShortWork;
      if (Config::kHeldStages == 1 && item > 0 && is_long && elect_one_lane()) prefetch_held(work);
      if constexpr (Config::kPass == Pass::kDq) prefetch_forward_results(work);
      TE_NO_UNROLL
      for (int group = 0; group < Config::kGroups; ++group) {
        Barrier& landed = reclaim_held(item, group);
        if (elect_one_lane()) load_held(work, item % Config::kHeldStages, group, landed);
      }
      if (kStartsInSteps && item == 0) {
        shared_.held_ring[Config::kGroups - 1].wait(0);
        shared_.start[0].publish(0);
        shared_.start[0].wait_until_released(0);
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
      if (item >= Config::kHeldStages && !leaves_sums<Config>(params_) && elect_one_lane()) {
        const int stage = item % Config::kHeldStages;
        const MappedRows* rows = shared_.result_rows[stage][group];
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
      held_rows(held.first, work, group).template prefetch<Shared::kFirstColumns>(maps_.held_first);
      if constexpr (Shared::kHoldsSecond) {
        held_rows(held.second, work, group).template prefetch<Config::kHeadV>(maps_.held_second);
      }
    }
  }

  TE_DEVICE void prefetch_forward_results(const Work& work) const {
    const Outputs& outputs = params_.outputs;
    const int row = work.row + lane_index() * (Config::kRows / 32);
    if (row < work.rows.real.end) {
      prefetch_to_l2(work.rows.statistic_of(outputs.lse, row, work.head));
      if (outputs.lse_residual)
        prefetch_to_l2(work.rows.statistic_of(outputs.lse_residual, row, work.head));
    }
    if (!elect_one_lane()) return;
    TE_NO_UNROLL
    for (int row = work.row; row < work.row + Config::kRows; row += Config::kColumns) {
      const auto prefetch = [&](const Tensor& tensor, const CUtensorMap& map) {
        MappedRows(tensor, work.rows, work.head, row).prefetch<Config::kHeadV>(map);
      };
      prefetch(outputs.out, maps_.out);
      if (Config::kPrecise && outputs.out_residual)
        prefetch(outputs.out_residual, maps_.out_residual);
    }
  }

  TE_DEVICE void load_held(const Work& work, int stage, int group, Barrier& landed) {
    const OperandPair held = operand_pair<kTransposed>(params_);
    const int row = work.row + group * kGroupRows;
    auto& first =
        reinterpret_cast<typename Shared::LoadedHeldFirst&>(shared_.held_first[stage][group]);
    landed.arrive_expecting(sizeof(first) + Shared::kHoldsSecond * Shared::HeldSecond::kBytes);
    held_rows(held.first, work, group).copy_to(first, maps_.held_first, landed);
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

  // Rows of several heads take turns, which TMA cannot do. A group that sees nothing needs none.
  TE_DEVICE void run_packed_queries() {
    shared_.works.for_each([&](const Work& work, uint32_t item) {
      TE_NO_UNROLL
      for (int group = 0; group < Config::kGroups; ++group) {
        shared_.held_ring[group].acquire(item);
        if (work.reach[group].any.empty()) continue;
        gather_packed_queries<Config, 32>(shared_.held_first[item % Config::kHeldStages][group],
                                          params_, work, group * kGroupRows);
      }
      await_own_copies();
      fence_async_proxy();
      for (auto& ring : shared_.held_ring) ring.publish(item);
    });
  }

  // Calls visit(in shared memory, in scratch) for each array of a tile's statistics.
  template <typename Visit>
  TE_DEVICE void for_each_statistic(int stage, Visit visit) const {
    auto& staged = shared_.statistics[stage];
    const QueryScratch& scratch = params_.queries;
    if constexpr (Config::kFoldsStatistics) {
      visit(staged.queries, static_cast<uint4*>(scratch.folded));
    } else {
      visit(staged.shifts, scratch.shift), visit(staged.deltas, scratch.delta);
      if (staged.kHoldsBases) visit(staged.bases, scratch.base);
    }
  }

  // Zeroes those past the sequence's end, and returns the bytes that are on their way.
  TE_DEVICE int load_statistics(const Tile& tile, int stage, Barrier& landed) const {
    const int count = queries_in_scratch(params_, tile.work.columns, tile.column, Config::kColumns);
    if (count < Config::kColumns) {
      TE_NO_UNROLL
      for (int query = count + lane_index(); query < Config::kColumns; query += 32) {
        for_each_statistic(stage, [&](auto* staged, auto*) { staged[query] = {}; });
      }
      fence_async_proxy();
      __syncwarp();
    }
    const int64_t index = scratch_index(params_, tile.work, tile.head, tile.column);
    const bool copies = elect_one_lane();
    int bytes = 0;
    for_each_statistic(stage, [&](auto* staged, auto* scratch) {
      if (copies) copy_bytes(staged, scratch + index, count * sizeof(*staged), landed);
      bytes += count * sizeof(*staged);
    });
    return bytes;
  }

  // Each lane copies the rows that one page holds. Those that no query sees arrive as zeros, since
  // their page may have been freed.
  template <typename Target, typename AcquireBuffer>
  TE_DEVICE void load_pages(Target& target, const Tensor& cache, const CUtensorMap& map,
                            const Tile& tile, AcquireBuffer acquire) const {
    const int offset = lane_index() * params_.page_box_rows, row = tile.column + offset;
    const Work& work = tile.work;
    const bool is_seen = !work.seen.within({row, row + params_.page_box_rows}).empty();
    const MappedRows rows(cache, page_holding(params_, work, row), work.kv_head,
                          is_seen ? row : work.columns.real.end);
    Barrier& landed = acquire();
    if (lane_index() == 0) landed.arrive_expecting(Target::kBytes);
    if (offset < Config::kColumns) rows.copy_to(target, map, landed, 0, offset);
    __syncwarp();
  }

  TE_DEVICE bool is_paged() const {
    return kDecodes && __builtin_expect(bool{params_.inputs.page_table}, false);
  }

  TE_DEVICE MappedRows streamed_rows(const Tensor& tensor, const Tile& tile) const {
    return {tensor, tile.work.columns, kTransposed ? tile.head : tile.work.kv_head, tile.column};
  }

  // Addresses are worked out before the wait, which leaves the least between it and the copy.
  TE_DEVICE void load_first(const Tile& tile) {
    const OperandPair streamed = operand_pair<!kTransposed>(params_);
    const int stage = tile.number % Config::kFirstStages;
    auto& target = loaded_part<Config::kWidensKeys>(shared_.first[stage]);
    const auto acquire = [&]() -> Barrier& { return shared_.first_ring.acquire(tile.number); };
    if (is_paged()) {
      return load_pages(target, streamed.first, maps_.first, tile, acquire);
    }
    const MappedRows first = streamed_rows(streamed.first, tile);
    const MappedRows second = streamed_rows(streamed.second, tile);
    Barrier& landed = acquire();
    int bytes = sizeof(target) + Config::kStreamsPairs * Shared::Second::kBytes;
    if constexpr (kTransposed) bytes += load_statistics(tile, stage, landed);
    if (!elect_one_lane()) return;
    if constexpr (Config::kEncoding == Encoding::kInt8) {
      const Work& work = tile.work;
      bytes += sizeof(KeyDescales);
      copy_bytes(&shared_.key_descales[stage],
                 key_descales_of(params_.inputs.k_descale, params_.problem.kv, work.columns,
                                 work.batch, work.kv_head, tile.column, Config::kColumns),
                 sizeof(KeyDescales), landed);
    }
    landed.arrive_expecting(bytes);
    first.copy_to(target, maps_.first, landed);
    if constexpr (Config::kStreamsPairs) {
      second.copy_to(shared_.second[stage], maps_.second, landed);
    }
  }

  TE_DEVICE void load_second(const Tile& tile) {
    const Tensor& tensor = operand_pair<!kTransposed>(params_).second;
    auto& target =
        loaded_part<Config::kWidensValues>(shared_.second[tile.number % Config::kSecondStages]);
    const auto acquire = [&]() -> Barrier& { return shared_.second_ring.acquire(tile.number); };
    if (is_paged()) {
      return load_pages(target, tensor, maps_.second, tile, acquire);
    }
    const MappedRows rows = streamed_rows(tensor, tile);
    Barrier& landed = acquire();
    if (!elect_one_lane()) return;
    landed.arrive_expecting(sizeof(target));
    rows.copy_to(target, maps_.second, landed);
  }

  TE_DEVICE void load_out(const Work& work, int row, uint32_t tile) {
    const MappedRows rows(params_.outputs.out, work.rows, work.head, row);
    Barrier& landed = shared_.second_ring.acquire(tile);
    if (!elect_one_lane()) return;
    landed.arrive_expecting(Shared::Second::kBytes);
    rows.copy_to(shared_.second[tile % Config::kSecondStages], maps_.out, landed);
  }

  // Only a precise pass reads it. If the caller kept none, rows past the end supply zeros.
  TE_DEVICE void load_out_residual(const Work& work, int row, uint32_t tile) {
    const Tensor& residual = params_.outputs.out_residual;
    const MappedRows rows(residual, work.rows, work.head, residual ? row : work.rows.real.end);
    Barrier& landed = shared_.first_ring.acquire(tile);
    if constexpr (!Config::kPrecise) {
      shared_.first_ring.publish(tile);
    } else if (elect_one_lane()) {
      landed.arrive_expecting(Shared::Second::kBytes);
      rows.copy_to(shared_.out_residual(tile), residual ? maps_.out_residual : maps_.out, landed);
    }
    if constexpr (Config::kCanStageBias) {
      if (params_.stages_bias) StagedBias<Config, Shared>(params_, shared_).load_nothing(tile);
    }
  }

  TE_DEVICE void load_bias(const Tile& tile) {
    if (!params_.stages_bias) return;
    const int row = tile.work.row;
    StagedBias<Config, Shared>(params_, shared_)
        .load(tile.number, maps_.bias, tile.work.batch, tile.head, kTransposed ? tile.column : row,
              kTransposed ? row : tile.column);
  }

  TE_DEVICE void add_dq(const Tile& tile) {
    constexpr int kStripRows = GradientSums::kStripRows;
    const Side& queries = tile.work.columns;
    const GradientSums& sums = params_.dq_sums;
    TE_NO_UNROLL
    for (int group = 0; group < Config::kGroups; ++group) {
      const int row = tile.column + Shared::dq_query_slab(group) * kGroupRows;
      const int column = Shared::dq_head_slab(group) * kSlabColumns;
      const int bytes = smaller(sums.width - column, kSlabColumns) * kStripRows * sizeof(float);
      const int rows = bytes > 0 ? queries.real.end - row : 0;
      float* strips = strip_of(sums, params_.problem.q, tile.work, queries, tile.head, row, column);
      shared_.dq_ring[group].wait(tile.number);
      if (elect_one_lane()) {
        TE_UNROLL
        for (int warp = 0; warp < kGroupWarps; ++warp) {
          if (warp * kStripRows >= rows) break;
          start_adding_to_global(strips + warp * kStripRows * sums.width,
                                 shared_.dq[group * kGroupWarps + warp], bytes);
        }
        if constexpr (Config::kPrecise) {
          if (column == 0 && rows > 0) {
            start_adding_to_global(
                dq_remainder_of(params_, queries, tile.work.batch, tile.head, row),
                shared_.remainders[group],
                smaller(round_up(rows, kStripRows), kGroupRows) * sizeof(float));
          }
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
