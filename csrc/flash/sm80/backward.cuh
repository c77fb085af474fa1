// Every backward pass on mma.sync. A block holds (Q, dO) and streams (K, V), or the reverse:
//
//   probs = held.first * streamed.first^T     first gradient  += grads * streamed.first
//   grads = held.second * streamed.second^T   second gradient += probs * streamed.second
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/sm80/staged_bias.cuh"
#include "flash/tile/operand_pair.cuh"
#include "flash/tile/score_gradient.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm80 {

template <typename Config>
struct BackwardStorage {
  static constexpr int kStages = 2;

  SharedTile<Config::kRows, Config::kHeadQk> held_first;
  TileIf<Config::kFirstGradient, Config::kRows, Config::kHeadV> held_second;
  SharedTile<Config::kColumns, Config::kHeadQk> first[kStages];
  SharedTile<Config::kColumns, Config::kHeadV> second[kStages];
  TileIf<Config::kAlsoMakesDq, Config::kRows, round_up(Config::kColumns, kSlabColumns)> grads;
  BiasTile<Config> bias[kStages];
  SharedStatistics<Config> statistics[kStages];  // if columns are queries
};

// A warp's share of grads^T * K: kStrips strips of 16 queries, and kWidth of the head's columns.
template <typename Config>
struct DqShare {
  static constexpr int kStrips = Config::kIsWhole ? 1 : 2;
  static constexpr int kWarpsDown = Config::kColumns / (16 * kStrips);
  static constexpr int kWidth = Config::kHeadQk * kWarpsDown / Config::kWarps;
  static_assert(kWarpsDown <= Config::kWarps && kWidth % 16 == 0, "warps cannot share this tile");

  const int query = threadIdx.x / 32 % kWarpsDown * 16 * kStrips;
  const int column = threadIdx.x / 32 / kWarpsDown * kWidth;
  Fragment<kWidth> strips[kStrips] = {};

  TE_DEVICE explicit DqShare(const BackwardStorage<Config>& shared) {
    TE_UNROLL
    for (int key = 0; key < Config::kRows; key += 16) {
      uint32_t words[kStrips][4];
      TE_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        shared.grads.template load_operand<true>(words[strip], key, query + 16 * strip);
      }
      multiply_step<typename Config::Element, true>(
          strips, [&](int strip) -> auto& { return words[strip]; }, shared.held_first, key, column);
    }
  }

  TE_DEVICE void add_to_sums(const Params& params, const Work& work, int head, int first_query) {
    TE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const int row = first_query + query + 16 * strip;
      if (row >= work.columns.real.end) return;
      float* sums =
          strip_of(params.dq_sums, params.problem.q, work, work.columns, head, row, column);
      TE_UNROLL
      for (int i = 0; i < kWidth / 8; ++i) {
        if (column + 8 * i >= params.dq_sums.width) break;
        add_to_global(sums + 128 * i + 4 * lane_index(), strips[strip].value + 4 * i);
      }
    }
  }

  TE_DEVICE void store(const Params& params, const Work& work, int head, int first_query) {
    using Element = typename Config::Element;
    const int row = first_query + query + lane_row();
    const auto scale_of = [&](int row) {
      return work.columns.is_real<Config::kHoles>(row) ? params.constants.gradient_scale : 0;
    };
    const auto result = to_result<Element>(strips[0], {scale_of(row), scale_of(row + 8)});
    const Tensor& dq = params.gradients.dq;
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_row(result, half, work.columns.row_of<Element>(dq, row + 8 * half, head) + column,
                row + 8 * half < params.problem.q.rows ? dq.size[3] - column : 0);
    }
  }
};

// A whole backward is its call's only pass, so it fills its own queries' scratch.
template <typename Config>
TE_DEVICE void compute_all_statistics(const Params& params, const Work& work) {
  const int strips = ceil_div(work.columns.real.end, 16);
  for (int index = threadIdx.x / 32; index < strips * params.group; index += Config::kWarps) {
    RowStatistics{}.compute<typename Config::Element, Config::kHeadV>(
        params, work.columns, work.batch, work.head + index / strips,
        index % strips * 16 + lane_row());
  }
  __syncthreads();
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    backward_kernel(const __grid_constant__ Params params) {
  using Element = typename Config::Element;
  constexpr int kStrips = Config::kStrips, kColumns = Config::kColumns;
  constexpr bool kTransposed = Config::kTransposed;
  auto& shared = shared_storage<BackwardStorage<Config>>();
  const Work work = work_of_block<Config>(params);
  if (!work.exists()) return;

  const OperandPair held = operand_pair<kTransposed>(params);
  const OperandPair streamed = operand_pair<!kTransposed>(params);
  const int held_head = kTransposed ? work.kv_head : work.head;
  copy_operand<Config>(shared.held_first, held.first, work.rows, held_head, work.row);
  if constexpr (Config::kFirstGradient) {
    copy_operand<Config>(shared.held_second, held.second, work.rows, held_head, work.row);
  }
  RowStatistics row_statistics[kStrips];
  if constexpr (!kTransposed) {
    TE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      row_statistics[strip].template compute<Config>(params, work,
                                                     Config::strip_row(strip) + lane_row());
    }
  }

  if constexpr (Config::kIsWhole) compute_all_statistics<Config>(params, work);

  Fragment<Config::kHeadQk> first_gradient[kStrips] = {};
  Fragment<Config::kHeadV> second_gradient[kStrips] = {};
  int stage = 0;
  for (int head = work.head; head < work.head + params.schedule.heads_per_work; ++head) {
    const auto copy_streamed = [&](int into, int column) {
      const int from = kTransposed ? head : work.kv_head;
      copy_operand<Config>(shared.first[into], streamed.first, work.columns, from, column);
      copy_operand<Config>(shared.second[into], streamed.second, work.columns, from, column);
      shared.bias[into].copy(params, work, head, column);
      if constexpr (kTransposed) {
        copy_statistics<Config>(shared.statistics[into], params, work, head, column);
      }
    };
    LaneRows rows[kStrips];
    TE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      rows[strip] = lane_rows<Config>(params, work, Config::strip_row(strip) + lane_row(), head);
    }

    TileWalk<Config> walk(params, work, head);
    if (!walk.done()) copy_streamed(stage, walk.column());
    for (; !walk.done(); stage ^= 1) {
      const int column = walk.column();
      const bool needs_mask = walk.needs_mask();
      walk.advance();
      await_copies();
      if (!walk.done()) copy_streamed(stage ^ 1, walk.column());

      Fragment<kColumns> probs[kStrips] = {}, grads[kStrips] = {};
      multiply_by_transpose<Config>(probs, shared.held_first, shared.first[stage]);
      if constexpr (Config::kFirstGradient) {
        multiply_by_transpose<Config>(grads, shared.held_second, shared.second[stage]);
      }

      Operand<kColumns> packed_probs[kStrips], packed_grads[kStrips];
      TE_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        auto& statistics = pick<kTransposed>(shared.statistics[stage], row_statistics[strip]);
        const ScoreTile tile =
            noting_large_scores({params, work, rows[strip], column, needs_mask}, statistics);
        KeepBits<Config, kColumns> kept;
        kept.draw(tile);
        differentiate_scores<Config>(tile, statistics, shared.bias[stage], kept, probs[strip],
                                     grads[strip], [] {});
        packed_probs[strip] = to_operand<Element>(probs[strip]);
        packed_grads[strip] = to_operand<Element>(grads[strip]);
        if constexpr (Config::kAlsoMakesDq) {
          shared.grads.store_operand(packed_grads[strip], Config::strip_row(strip));
        }
      }

      if constexpr (Config::kSecondGradient) {
        multiply<Element>(second_gradient, packed_probs, shared.second[stage]);
      }
      if constexpr (Config::kFirstGradient) {
        multiply<Element>(first_gradient, packed_grads, shared.first[stage]);
      }
      if constexpr (Config::kAlsoMakesDq) {
        __syncthreads();
        DqShare<Config> dq(shared);
        Config::kIsWhole ? dq.store(params, work, head, column)
                         : dq.add_to_sums(params, work, head, column);
      }
    }
  }
  await_copies();  // of the held operands, if no tile was visited

  TE_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    if constexpr (Config::kPrecise && !kTransposed) {
      row_statistics[strip].remainders.template correct<Config>(
          params, work, Config::strip_row(strip) + lane_row(), first_gradient[strip]);
    }
    store_gradients<Config>(params, work, Config::strip_row(strip) + lane_row(),
                            first_gradient[strip], second_gradient[strip]);
  }
}

}  // namespace te_attn::flash::sm80
