// Every backward pass on mma.sync. A block holds (Q, dO) and streams (K, V), or the reverse:
//
//   probs = held.first * streamed.first^T     first gradient  += grads * streamed.first
//   grads = held.second * streamed.second^T   second gradient += probs * streamed.second
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/tile/operand_pair.cuh"
#include "flash/tile/score_gradient.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm80 {

template <typename Config>
struct BackwardStorage {
  static constexpr int kStages = 2;
  static_assert(Config::kTransposed ? Config::kColumns <= 64 : Config::kRows % 64 == 0,
                "the dq pass must fill all of the scratch that the others read");

  SharedTile<Config::kRows, Config::kHeadQk> held_first;
  TileIf<Config::kFirstGradient, Config::kRows, Config::kHeadV> held_second;
  SharedTile<Config::kColumns, Config::kHeadQk> first[kStages];
  SharedTile<Config::kColumns, Config::kHeadV> second[kStages];
  TileIf<Config::kSumsDq, Config::kRows, round_up(Config::kColumns, kSlabColumns)> grads;
  SharedStatistics<Config> statistics[kStages];  // if columns are queries
};

TE_DEVICE void add_to_global(float* target, const float* values) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(target), {values[0], values[1], values[2], values[3]});
#else
  TE_UNROLL
  for (int i = 0; i < 4; ++i) atomicAdd(target + i, values[i]);
#endif
}

// Adds grads^T * K to the sums of dq, the warps sharing it in blocks of 32 queries.
template <typename Config>
TE_DEVICE void add_to_dq(const BackwardStorage<Config>& shared, const Params& params,
                         int64_t first_query) {
  constexpr int kWarpsDown = Config::kColumns / 32;
  constexpr int kWidth = Config::kHeadQk * kWarpsDown / Config::kWarps;
  static_assert(kWidth % 16 == 0, "too many warps for this tile of dq");
  const int warp = threadIdx.x / 32;
  const int query = warp % kWarpsDown * 32, column = warp / kWarpsDown * kWidth;

  Fragment<kWidth> dq[2] = {};
  TE_UNROLL
  for (int key = 0; key < Config::kRows; key += 16) {
    uint32_t words[2][4];
    shared.grads.template load_operand<true>(words[0], key, query);
    shared.grads.template load_operand<true>(words[1], key, query + 16);
    multiply_step<typename Config::Element, true>(
        dq, [&](int strip) -> auto& { return words[strip]; }, shared.held_first, key, column);
  }
  TE_UNROLL
  for (int strip = 0; strip < 2; ++strip) {
    float* sums = dq_sums_at(params, first_query + query + 16 * strip, column);
    TE_UNROLL
    for (int i = 0; i < kWidth / 2; i += 4) {
      add_to_global(sums + 32 * i + 4 * lane_index(), dq[strip].value + i);
    }
  }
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

  Fragment<Config::kHeadQk> first_gradient[kStrips] = {};
  Fragment<Config::kHeadV> second_gradient[kStrips] = {};
  int stage = 0;
  for (int head = work.head; head < work.head + params.schedule.heads_per_work; ++head) {
    const auto copy_streamed = [&](int into, int column) {
      const int from = kTransposed ? head : work.kv_head;
      copy_operand<Config>(shared.first[into], streamed.first, work.columns, from, column);
      copy_operand<Config>(shared.second[into], streamed.second, work.columns, from, column);
      if constexpr (kTransposed) {
        copy_statistics<Config>(shared.statistics[into], params,
                                scratch_index(params, work, head, column));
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
        const ScoreTile tile{params, work, rows[strip], column, needs_mask};
        KeepBits<Config, kColumns> kept;
        kept.draw(tile);
        differentiate_scores<Config>(
            tile, pick<kTransposed>(shared.statistics[stage], row_statistics[strip]),
            GlobalBias<Config>{}, kept, probs[strip], grads[strip], [] {});
        packed_probs[strip] = to_operand<Element>(probs[strip]);
        packed_grads[strip] = to_operand<Element>(grads[strip]);
        if constexpr (Config::kSumsDq) {
          shared.grads.store_operand(packed_grads[strip], Config::strip_row(strip));
        }
      }

      if constexpr (Config::kSecondGradient) {
        multiply<Element>(second_gradient, packed_probs, shared.second[stage]);
      }
      if constexpr (Config::kFirstGradient) {
        multiply<Element>(first_gradient, packed_grads, shared.first[stage]);
      }
      if constexpr (Config::kSumsDq) {
        __syncthreads();
        add_to_dq<Config>(shared, params, scratch_index(params, work, head, column));
      }
    }
  }
  await_copies();  // of the held operands, if no tile was visited

  TE_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    store_gradients<Config>(params, work, Config::strip_row(strip) + lane_row(),
                            first_gradient[strip], second_gradient[strip]);
  }
}

}  // namespace te_attn::flash::sm80
