// Every backward pass on wgmma. A block holds (Q, dO) and streams (K, V), or the reverse:
//
//   probs = held.first * streamed.first^T     first gradient  += grads * streamed.first
//   grads = held.second * streamed.second^T   second gradient += probs * streamed.second
//
// Both left operands of the gradients are then already in registers. Only the one-pass backward
// sends `grads` through shared memory, for dq. That product needs both groups' share, so it runs a
// step late, and the turns that the groups take are all the synchronisation it needs.
//
// The pass for dq also works out the rows' statistics. For those, each work's stream begins with
// its own rows of the output.
#pragma once

#include "flash/sm90/column_statistics.cuh"
#include "flash/sm90/config.cuh"
#include "flash/sm90/consumer.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
class BackwardConsumer : public Consumer<Config> {
  using Base = Consumer<Config>;
  using Base::clear_holes, Base::may_have_holes, Base::group, Base::row_in_tile, Base::rows_of;
  using Base::params_, Base::shared_, Base::tile_, Base::warp_;
  using Element = typename Config::Element;
  using Shared = Storage<Config>;
  using Dq = Fragment<Config::kPrecise ? kSlabColumns + 8 : Shared::kDqColumns>;
  static constexpr int kColumns = Config::kColumns;
  static constexpr bool kTransposed = Config::kTransposed;
  // With no registers for both products at once, the probabilities are rounded before the second.
  static constexpr bool kStaggers = Config::kPass == Pass::kDkDv && Config::kHeadQk > 128;
  // They are scaled up by this for rounding, or float16 would lose the small ones, which dk needs.
  static constexpr float kLift = kStaggers && std::is_same_v<Element, __half> ? 0x1p14f : 1;
  // The previous tile's dq joins a step's first turn, or its second if the products there are long
  // enough to hide handing it over.
  static constexpr bool kDqLast = Config::kSumsDq && kColumns == 64;
  static constexpr bool kDqFirst = Config::kSumsDq && !kDqLast;
  static constexpr bool kRecentres = Config::kPrecise && !kTransposed;
  // So that they arrive while the tiles are worked on.
  static constexpr bool kLoadsCentresEarly =
      kRecentres && !Remainders::kHidesKeys<Config> && Config::kHeadQk <= 192;
  static_assert(!kStaggers || !Config::may_have(kSoftcap) && !Config::may_have(kDropout));

 public:
  TE_DEVICE BackwardConsumer(const Params& params, Shared& shared, int warp)
      : Base(params, shared, warp), turns_(group()) {}

  TE_DEVICE void run() {
    shared_.works.for_each([&](const Work& work, uint32_t item) {
      held_stage_ = item % Config::kHeldStages;
      if constexpr (kTransposed) {
        await_held(work, item);
      } else {
        compute_statistics(work, item);
      }
      [[maybe_unused]] Centres<Element, Config::kHeadQk> centres;
      if constexpr (kLoadsCentresEarly) centres = load_centres(work);
      first_gradient_ = {};
      second_gradient_ = {};
      row_sums_ = {};

      // One pass has no registers for a copy of the reach. If it also rounds dq, it has none for
      // `rows` either, and works them out again at each step.
      const Reach copy = Base::reach_of(work);
      const Reach& reach = Config::kSumsDq ? work.reach[group()] : copy;
      const int heads = kTransposed ? params_.schedule.heads_per_work : 1;
      for (int index = 0; index < heads; ++index) {
        const int head = work.head + index;
        const LaneRows rows = rows_of(work, head);
        for (TileWalk<Config> walk(params_, work, head); !walk.done(); walk.advance(), ++tile_) {
          if (!Config::kSumsDq && walk.is_hidden(reach)) {
            skip_step();
          } else {
            step({params_, work, Config::kRoundsDq ? rows_of(work, head) : rows, walk.column(),
                  walk.needs_mask(reach)});
          }
        }
      }
      if constexpr (Config::kSumsDq) finish_last_dq();
      if constexpr (kRecentres) {
        if constexpr (!kLoadsCentresEarly) centres = load_centres(work);
        for (int half = 0; half < 2; ++half)
          row_statistics_.remainders.add(half, row_sums_.at(half, 0) / 4);
        row_statistics_.remainders.correct(centres, first_gradient_);
      }
      if constexpr (kLift != 1) second_gradient_ = times(second_gradient_, 1 / kLift);
      store_results(work, item);
    });
  }

 private:
  TE_DEVICE auto& held_first() const { return shared_.held_first[held_stage_][group()]; }
  TE_DEVICE auto& held_second() const { return shared_.held_second[held_stage_][group()]; }

  TE_DEVICE auto load_centres(const Work& work) const {
    return row_statistics_.remainders.template load_centres<Config, Config::kHeadQk>(params_, work,
                                                                                     row_in_tile());
  }

  TE_DEVICE void await_held(const Work& work, uint32_t item) {
    shared_.held_ring[group()].wait(item);
    if constexpr (Config::kSumsDq) {
      shared_.held_ring[1 - group()].wait(item);
      const int row = work.row + group() * kGroupRows;
      if (may_have_holes(work.rows, row)) clear_holes(work.rows, row, held_first(), held_second());
    }
  }

  TE_DEVICE void compute_statistics(const Work& work, uint32_t item) {
    const auto add_dots = [&](float (&dots)[2]) {
      await_held(work, item);
      TE_NO_UNROLL
      for (int first_row = 0; first_row < Config::kRows; first_row += kColumns, ++tile_) {
        const int row = group() * kGroupRows - first_row;
        if (0 <= row && row < kColumns) multiply_by_output(row, dots);
        skip_step();
      }
    };
    row_statistics_.compute<Config::kPrecise>(params_, work.rows, work.batch, work.head,
                                              work.row + row_in_tile(), add_dots);
  }

  // out . dout is the diagonal of dO O^T. The group's output is in this tile from `row` on.
  TE_DEVICE void multiply_by_output(int row, float (&dots)[2]) {
    Fragment<kGroupRows> products;
    shared_.first_ring.wait(tile_);
    await_second();
    begin_product();
    if constexpr (Config::kPrecise) {
      add_times_transpose<Element>(products, held_second(), shared_.out_residual(tile_), false,
                                   row);
    }
    add_times_transpose<Element>(products, held_second(),
                                 shared_.second[tile_ % Config::kSecondStages], Config::kPrecise,
                                 row);
    end_product();
    await_products<0>(products);
    const int diagonal = Base::strip_in_group() + lane_row() - lane_column();
    products.for_each([&](float product, int half, int offset) {
      if (offset / 8 % 2 == half && offset == diagonal + 8 * half) dots[half] = product;
    });
  }

  // With folded statistics, the products come out with the base and the delta subtracted.
  template <typename Held, typename Streamed>
  TE_DEVICE void start_product(Fragment<kColumns>& product, const Held& held,
                               const Streamed& streamed, Folding::Which statistic) {
    begin_product();
    add_times_transpose<Element>(product, held, streamed, false);
    if constexpr (Config::kFoldsStatistics) {
      shared_.folding[0].add(statistic, shared_.statistics[tile_ % Config::kFirstStages], product);
    }
    end_product();
  }

  TE_DEVICE void step(const ScoreTile& place) {
    const int stage = tile_ % Config::kFirstStages;
    auto& first = shared_.first[stage];
    auto& second = shared_.second[tile_ % Config::kSecondStages];
    shared_.first_ring.wait(tile_);
    if (may_have_holes(place.work.columns, place.column)) {
      await_second();
      clear_holes(place.work.columns, place.column, first, second);
    }
    auto&& statistics = statistics_of(stage);
    const ScoreTile tile = noting_large_scores(place, statistics);

    Fragment<kColumns> probs, grads;
    Dq dq;
    turns_.wait();
    if constexpr (kDqFirst) start_dq(dq);
    start_product(probs, held_first(), first, Folding::kBase);
    if constexpr (kDqFirst) await_room_for_dq(), hand_over_dq<1>(dq);
    if constexpr (Config::kFirstGradient && !kStaggers) {
      await_second();
      start_product(grads, held_second(), second, Folding::kDelta);
    }
    turns_.pass();
    KeepBits<Config, kColumns> kept;
    Base::draw_while_waiting(tile, kept);
    Base::await_bias();

    Operand<kColumns> packed_probs, packed_grads;
    await_products<Config::kFirstGradient && !kStaggers>(probs);
    differentiate_scores<Config>(tile, statistics, *this, kept, probs, grads, [&] {
      if constexpr (kStaggers) {
        packed_probs = to_operand<Element>(times(probs, kLift));
        multiply<Element>(second_gradient_, packed_probs, second);
        start_product(grads, held_second(), second, Folding::kDelta);
        await_products<0>(grads, second_gradient_, packed_probs);
        probs = times(to_fragment<Element>(packed_probs), 1 / kLift);
      } else if constexpr (Config::kFirstGradient) {
        pin(probs);
        await_products<0>(grads);
        if (!Config::kStreamsPairs) shared_.second_ring.release(tile_);
      }
    });
    Base::release_bias(tile_);
    if constexpr (Config::kFirstGradient) packed_grads = to_operand<Element>(grads);
    if constexpr (Config::kSumsDq) {
      shared_.grads[tile_ % 2][group()].store_operand(packed_grads, Base::strip_in_group());
    }

    if constexpr (kStaggers) {
      multiply<Element>(first_gradient_, packed_grads, first);
    } else {
      packed_probs = to_operand<Element>(probs);
      if constexpr (kDqLast) await_room_for_dq();
      turns_.wait();
      if constexpr (kDqLast) start_dq(dq);
      if constexpr (Config::kSecondGradient)
        multiply<Element>(second_gradient_, packed_probs, second);
      if constexpr (kRecentres && Config::kHasOnes) {
        multiply_and_sum<Element>(first_gradient_, row_sums_, packed_grads, first, shared_.ones[0]);
      } else if constexpr (Config::kFirstGradient) {
        multiply<Element>(first_gradient_, packed_grads, first);
      }
      if constexpr (Config::kSumsDq) fence_async_proxy();
      if constexpr (kDqLast) await_products<2>(dq);
      turns_.pass();
      if constexpr (kDqLast) hand_over_dq<2>(dq);
      owes_dq_ = true;
    }

    await_products<0>();
    if constexpr (Config::kSecondGradient && !kStaggers) pin(second_gradient_), pin(packed_probs);
    if constexpr (Config::kFirstGradient) pin(first_gradient_), pin(packed_grads);
    if constexpr (kRecentres && Config::kHasOnes) pin(row_sums_);
    shared_.first_ring.release(tile_);
  }

  // A buffer must have been filled before it is released, even unread.
  TE_DEVICE void skip_step() {
    shared_.first_ring.wait(tile_);
    shared_.first_ring.release(tile_);
    await_second();
    if (!Config::kStreamsPairs) shared_.second_ring.release(tile_);
    Base::await_bias();
    Base::release_bias(tile_);
  }

  TE_DEVICE void await_second() const {
    if (!Config::kStreamsPairs) shared_.second_ring.wait(tile_);
  }

  TE_DEVICE decltype(auto) statistics_of(int stage) {
    if constexpr (!kTransposed) {
      return (row_statistics_);
    } else if constexpr (kColumns <= 64 && !Config::may_have(kSoftcap) &&
                         !Config::kFoldsStatistics && !kStaggers) {
      return FetchedStatistics<Config>(shared_.statistics[stage]);
    } else {
      return (shared_.statistics[stage]);
    }
  }

  // For the previous tile. In a work's first step this product is of stale data, and is dropped.
  TE_DEVICE void start_dq(Dq& dq) {
    static_assert(kColumns * Shared::HeldFirst::kSlabs == 2 * kGroupRows && Config::kGroups == 2);
    begin_product();
    TE_UNROLL
    for (int keys = 0; keys < Config::kGroups; ++keys) {
      const auto& grads = shared_.grads[(tile_ - 1) % 2][keys].slab(Shared::dq_query_slab(group()));
      const auto& held = shared_.held_first[held_stage_][keys].slab(Shared::dq_head_slab(group()));
      if constexpr (Config::kPrecise) {
        add_transpose_times<Element>(dq, grads, held, shared_.ones[0], keys > 0);
      } else {
        add_transpose_times<Element>(dq, grads, held, keys > 0);
      }
    }
    end_product();
  }

  TE_DEVICE void await_room_for_dq() {
    if (owes_dq_) shared_.dq_ring[group()].acquire(tile_ - 1);
  }

  // Leaves dq for the producer to add to the sums. kRunning later products may go on meanwhile.
  template <int kRunning>
  TE_DEVICE void hand_over_dq(Dq& dq) {
    await_products<kRunning>(dq);
    if (!owes_dq_) return;
    TE_UNROLL
    for (int i = 0; i < Shared::kDqColumns / 8; ++i) {
      const float* value = dq.value + 4 * i;
      shared_.dq[warp_][i][lane_index()] = {value[0], value[1], value[2], value[3]};
    }
    if constexpr (Config::kPrecise) {
      const int half = threadIdx.x % 2;
      shared_.remainders[group()][Base::strip_in_group() + lane_row() + 8 * half] =
          half ? dq.at(1, kSlabColumns) : dq.at(0, kSlabColumns);
    }
    fence_async_proxy();
    shared_.dq_ring[group()].publish(tile_ - 1);
  }

  TE_DEVICE void finish_last_dq() {
    Dq dq;
    turns_.wait();
    start_dq(dq);
    turns_.pass();
    await_room_for_dq();
    hand_over_dq<0>(dq);
    owes_dq_ = false;
  }

  TE_DEVICE void store_results(const Work& work, uint32_t item) {
    const bool by_tma = Config::kStoresByTma && !leaves_sums<Config>(params_);
    if (by_tma) replace_held_with_results(work);
    shared_.held_ring[group()].release(item);
    if constexpr (Config::kSumsDq) shared_.held_ring[1 - group()].release(item);
    if (!by_tma)
      store_gradients<Config>(params_, work, row_in_tile(), first_gradient_, second_gradient_);
  }

  TE_DEVICE void replace_held_with_results(const Work& work) {
    if constexpr (Config::kStoresByTma) {
      static_assert(Config::kFirstGradient, "dv replaces V, which this pass does not hold");
      // Every product that reads the held operands must be over. For dq, both groups read K.
      Config::kSumsDq ? sync_consumers<Config::kGroups>() : sync_group(group());
      if constexpr (Config::kSecondGradient) {
        held_second().store_operand(
            finish_gradient<Config, false>(params_, work, row_in_tile(), second_gradient_),
            Base::strip_in_group());
      }
      held_first().store_operand(
          finish_gradient<Config, true>(params_, work, row_in_tile(), first_gradient_),
          Base::strip_in_group());
      fence_async_proxy();
    }
  }

  const std::conditional_t<Config::kSumsDq, Turns<Config::kGroups>, NoTurns> turns_;
  int held_stage_;
  bool owes_dq_ = false;
  RowStatistics row_statistics_;
  Fragment<Config::kHeadQk> first_gradient_;
  Fragment<Config::kHeadV> second_gradient_;
  Fragment<8> row_sums_;  // of the rounded score gradients, if the tensor cores make them
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ Params params,
                    const __grid_constant__ TensorMaps maps) {
  run_block<Config, BackwardConsumer<Config>>(params, maps);
}

}  // namespace te_attn::flash::sm90
