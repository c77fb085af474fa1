// The sliced backward passes. A block holds (Q, dO) and streams (K, V), or the reverse:
//
//   probs = held.first * streamed.first^T     first gradient  += grads * streamed.first
//   grads = held.second * streamed.second^T   second gradient += probs * streamed.second
//
// The two streamed tiles take turns: each arrives while the other is multiplied.
#pragma once

#include "flash/sliced/config.cuh"
#include "flash/sliced/products.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/tile/score_gradient.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sliced {

template <typename Config>
struct BackwardStorage {
  // A pass that makes both gradients needs the second tile from start to end.
  static constexpr int kSecondStages = Config::kFirstGradient && Config::kSecondGradient ? 2 : 1;
  using HeldFirst = Held<Config, Config::kSliceQk>;
  using HeldSecond = Held<Config, Config::kSliceV>;

  Streamed<Config, Config::kSliceQk> first;
  Streamed<Config, Config::kSliceV> second[kSecondStages];
  typename HeldFirst::Storage held_first;
  std::conditional_t<Config::kFirstGradient, typename HeldSecond::Storage, Absent> held_second;
  Exchange<Config> exchange;
  PlainStatistics<Config> statistics;  // if columns are queries
  Work work;
};

// Stands in for the operand that the pass for dv alone does not hold.
struct NotHeld {
  TE_DEVICE explicit NotHeld(Absent&) {}
  template <typename RowAt>
  TE_DEVICE void start_copying(const Tensor&, RowAt) {}
  TE_DEVICE void split_in_place() {}
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    backward_kernel(const __grid_constant__ Params params) {
  using Element = typename Config::Element;
  using Storage = BackwardStorage<Config>;
  constexpr bool kTransposed = Config::kTransposed, kNeedsGrads = Config::kFirstGradient;
  auto& shared = shared_storage<Storage>();
  const Work& work = describe_in_shared<Config>(params, shared.work);
  if (!work.exists()) return;

  const OperandPair held = operand_pair<kTransposed>(params);
  const OperandPair streamed = operand_pair<!kTransposed>(params);
  const int held_head = kTransposed ? work.kv_head : work.head;
  const int row_in_tile = Config::strip_row() + lane_row();
  typename Storage::HeldFirst held_first(shared.held_first);
  std::conditional_t<kNeedsGrads, typename Storage::HeldSecond, NotHeld> held_second(
      shared.held_second);
  start_copying_rows<Config>(held_first, held.first, work.rows, held_head, work.row);
  start_copying_rows<Config>(held_second, held.second, work.rows, held_head, work.row);
  RowStatistics row_statistics;

  Fragment<Config::kSliceQk> first_gradient = {};
  Fragment<Config::kSliceV> second_gradient = {};
  int stage = 0;
  const int heads = kTransposed ? params.schedule.heads_per_work : 1;
  for (int head = work.head; head < work.head + heads; ++head) {
    const int streamed_head = kTransposed ? head : work.kv_head;
    const auto start_first = [&](int column) {
      start_copying_rows<Config>(shared.first, streamed.first, work.columns, streamed_head, column);
      if constexpr (kTransposed) {
        sm80::copy_statistics<Config>(shared.statistics, params, work, head, column);
      }
    };
    const auto start_second = [&](auto& tile, int column) {
      start_copying_rows<Config>(tile, streamed.second, work.columns, streamed_head, column);
    };
    TileWalk<Config> walk(params, work, head);
    // The tile that is multiplied last arrives last.
    const auto start_next_step = [&] {
      if (walk.done()) return;
      kNeedsGrads ? start_second(shared.second[stage], walk.column()) : start_first(walk.column());
    };
    const LaneRows rows = lane_rows<Config>(params, work, row_in_tile, head);
    start_next_step();
    if (head == work.head) {
      if constexpr (!kTransposed) row_statistics.compute<Config>(params, work, row_in_tile);
      await_own_copies();
      held_first.split_in_place(), held_second.split_in_place();
    }

    while (!walk.done()) {
      const int column = walk.column();
      const bool needs_mask = walk.needs_mask();
      walk.advance();
      auto& second = shared.second[stage];
      Fragment<Config::kColumns> grads;
      bool second_has_faint_values;
      if constexpr (kNeedsGrads) {
        second_has_faint_values = await_tile<Config, Config::kSecondGradient>(second);
        grads = share_of_scores<Config>(held_second, second, [&] { start_first(column); });
        stage = (stage + 1) % Storage::kSecondStages;
      }
      const bool first_has_faint_values = await_tile<Config, kNeedsGrads>(shared.first);
      auto probs = share_of_scores<Config>(held_first, shared.first, [&] {
        if constexpr (kNeedsGrads) {
          start_next_step();
          shared.exchange.add_up(grads);
          if (Config::kSlices > 1) __syncthreads();
        } else {
          start_second(second, column);
        }
      });
      shared.exchange.add_up(probs);

      auto& statistics = pick<kTransposed>(shared.statistics, row_statistics);
      const ScoreTile tile =
          noting_large_scores({params, work, rows, column, needs_mask}, statistics);
      KeepBits<Config, Config::kColumns> kept;
      kept.draw(tile);
      differentiate_scores<Config>(tile, statistics, GlobalBias<Config>{}, kept, probs, grads,
                                   [] {});

      if constexpr (kNeedsGrads) {
        auto weights = to_operand<Element>(grads);
        if (first_has_faint_values) {
          add_faint_values<Config>(first_gradient, weights, shared.first,
                                   [&] { start_first(column); });
        }
        add_product<Config>(first_gradient, weights, shared.first);
      } else {
        second_has_faint_values = await_tile<Config, true>(second);
      }
      if constexpr (Config::kSecondGradient) {
        auto weights = to_operand<Element>(probs);
        if (second_has_faint_values) {
          add_faint_values<Config>(second_gradient, weights, second,
                                   [&] { start_second(second, column); });
        }
        add_product<Config>(second_gradient, weights, second, [&] {
          if (!kNeedsGrads) start_next_step();
        });
      }
    }
  }
  if constexpr (Config::kPrecise && !kTransposed) {
    row_statistics.remainders.correct<Config>(params, work, row_in_tile, first_gradient,
                                              Config::slice() * Config::kSliceQk);
  }
  store_gradients<Config>(params, work, row_in_tile, first_gradient, second_gradient,
                          Config::slice());
}

}  // namespace te_attn::flash::sliced
