// Every backward pass on wgmma. A block holds (Q, dO) and streams (K, V), or the reverse:
//
//   probs = held.first * streamed.first^T     first gradient  += grads * streamed.first
//   grads = held.second * streamed.second^T   second gradient += probs * streamed.second
//
// Both left operands of the gradients are then already in registers. Only the one-pass backward
// sends `grads` through shared memory, for dq.
#pragma once

#include "flash/sm90/consumer.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
class BackwardConsumer : public Consumer<Config> {
  using Base = Consumer<Config>;
  using Base::clear_holes, Base::may_have_holes, Base::group, Base::rows_of;
  using Base::params_, Base::shared_, Base::tile_, Base::turns_, Base::warp_;
  using Element = typename Config::Element;
  static constexpr int kColumns = Config::kColumns;
  static constexpr bool kTransposed = Config::kTransposed;

 public:
  using Base::Base;

  TE_DEVICE void run() {
    shared_.works.for_each([&](const Work& work, uint32_t item) {
      held_stage_ = item % Config::kHeldStages;
      first_gradient_ = {};
      second_gradient_ = {};
      if constexpr (!kTransposed) row_statistics_.load(params_, work, rows_of(work, work.head));
      await_held(work, item);

      const int heads = kTransposed ? params_.schedule.heads_per_work : 1;
      for (int head = work.head; head < work.head + heads; ++head) {
        for (TileWalk<Config> walk(params_, work, head); !walk.done(); walk.advance(), ++tile_) {
          step({params_, work, rows_of(work, head), walk.column(), walk.needs_mask()});
        }
      }

      shared_.held_ring[group()].release(item);
      if (Config::kSumsDq) shared_.held_ring[1 - group()].release(item);
      store_gradients<Config>(params_, work, Base::row_in_tile(), first_gradient_, second_gradient_);
    });
    if (Config::kSumsDq) await_additions();
  }

 private:
  TE_DEVICE void await_held(const Work& work, uint32_t item) {
    shared_.held_ring[group()].wait(item);
    if constexpr (Config::kSumsDq) {
      shared_.held_ring[1 - group()].wait(item);
      const int row = work.row + group() * kGroupRows;
      if (may_have_holes(work.rows, row)) {
        clear_holes(work.rows, row, shared_.held_first[held_stage_][group()],
                    shared_.held_second[held_stage_][group()]);
      }
    }
  }

  TE_DEVICE void step(const ScoreTile& tile) {
    const int stage = tile_ % Config::kFirstStages;
    auto& first = shared_.first[stage];
    auto& second = shared_.second[tile_ % Config::kSecondStages];
    shared_.first_ring.wait(tile_);
    shared_.second_ring.wait(tile_);
    if (may_have_holes(tile.work.columns, tile.column)) {
      clear_holes(tile.work.columns, tile.column, first, second);
    }

    Fragment<kColumns> probs, grads;
    if (!(Config::kTweak & 2)) turns_.wait();
    multiply_by_transpose<Element>(probs, shared_.held_first[held_stage_][group()], first);
    if constexpr (Config::kFirstGradient) {
      multiply_by_transpose<Element>(grads, shared_.held_second[held_stage_][group()], second);
    }
    if (!(Config::kTweak & 2)) turns_.pass();

    await_products<Config::kFirstGradient>(probs);
    differentiate_scores<Config>(tile, statistics(stage), *this, probs, grads, [&] {
      if constexpr (Config::kFirstGradient) {
        pin(probs);
        if (!(Config::kTweak & 1)) shared_.first_ring.wait(tile_);
        await_products<0>(grads);
      }
      if (!Config::kSecondGradient) shared_.second_ring.release(tile_);
    });
    Operand<kColumns> packed_probs = to_operand<Element>(probs), packed_grads;
    if constexpr (Config::kFirstGradient) packed_grads = to_operand<Element>(grads);
    if constexpr (Config::kSumsDq) share_grads(packed_grads);

    if (!(Config::kTweak & 2)) turns_.wait();
    if constexpr (Config::kSecondGradient) multiply<Element>(second_gradient_, packed_probs, second);
    if constexpr (Config::kFirstGradient) multiply<Element>(first_gradient_, packed_grads, first);
    if (!(Config::kTweak & 2)) turns_.pass();

    Fragment<kSlabColumns> dq;
    if constexpr (Config::kSumsDq) start_dq(dq);
    await_products<Config::kSumsDq ? Config::kGroups : 0>();
    if constexpr (Config::kSecondGradient) pin(second_gradient_), pin(packed_probs);
    if constexpr (Config::kFirstGradient) pin(first_gradient_), pin(packed_grads);
    shared_.first_ring.release(tile_);
    if (Config::kSecondGradient) shared_.second_ring.release(tile_);
    if constexpr (Config::kSumsDq) add_dq(tile, dq);
  }

  TE_DEVICE const auto& statistics(int stage) const {
    if constexpr (kTransposed) {
      return shared_.statistics[stage];
    } else {
      return row_statistics_;
    }
  }

  // Two buffers are enough: a group that has seen the other's next tile stored knows that the other
  // has finished with this one.
  TE_DEVICE void share_grads(const Operand<kColumns>& grads) {
    shared_.grads[tile_ % 2][group()].store_operand(grads, warp_ % kGroupWarps * 16);
    fence_async_proxy();
    shared_.grads_stored[group()][tile_ % 2].arrive_warp();
  }

  // A tile of dq is two blocks of 64 x 64, side by side or one above the other. Each group makes one.
  TE_DEVICE int dq_query_slab() const { return kColumns == kSlabColumns ? 0 : group(); }
  TE_DEVICE int dq_head_slab() const { return kColumns == kSlabColumns ? group() : 0; }

  TE_DEVICE void start_dq(Fragment<kSlabColumns>& dq) {
    static_assert(kColumns * Config::kHeadQk == 2 * 64 * 64 && Config::kGroups == 2);
    TE_UNROLL
    for (int keys = 0; keys < Config::kGroups; ++keys) {
      shared_.grads_stored[keys][tile_ % 2].wait(tile_ / 2 % 2);
    }
    TE_UNROLL
    for (int keys = 0; keys < Config::kGroups; ++keys) {
      multiply_transpose_by<Element>(dq, shared_.grads[tile_ % 2][keys].slab(dq_query_slab()),
                                     shared_.held_first[held_stage_][keys].slab(dq_head_slab()),
                                     keys > 0);
    }
  }

  // Each warp adds its own 16 rows, so the hand-over to TMA needs no barrier.
  TE_DEVICE void add_dq(const ScoreTile& tile, Fragment<kSlabColumns>& dq) {
    auto& staged = shared_.dq[warp_];
    await_additions_read();
    __syncwarp();
    await_products<0>(dq);
    TE_UNROLL
    for (int i = 0; i < kSlabColumns / 8; ++i) {
      const float* value = dq.value + 4 * i;
      staged[i][lane_index()] = {value[0], value[1], value[2], value[3]};
    }
    fence_async_proxy();
    __syncwarp();
    if (elect_one_lane()) {
      const int query = tile.column + dq_query_slab() * kGroupRows + warp_ % kGroupWarps * 16;
      const int64_t index = scratch_index(params_, tile.work, tile.rows.head[0], query);
      start_adding_to_global(
          dq_sums_at(params_, index, dq_head_slab() * kSlabColumns), staged,
          sizeof(staged));
    }
  }

  int held_stage_;
  RowStatistics row_statistics_;
  Fragment<Config::kHeadQk> first_gradient_;
  Fragment<Config::kHeadV> second_gradient_;
};

}  // namespace te_attn::flash::sm90
