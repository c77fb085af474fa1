// The forward on wgmma. Each step starts Q K^T for one tile and P V for the tile before, and runs
// the softmax while P V is under way. The steps run on from one work into the next, so the tensor
// cores stay busy while a finished work is written out.
#pragma once

#include "flash/sm90/config.cuh"
#include "flash/sm90/consumer.cuh"
#include "flash/sm90/key_product.cuh"
#include "flash/tile/softmax.cuh"

namespace te_attn::flash::sm90 {

// Most steps raise no row's maximum, and tile/softmax.cuh has two quick ways to make sure of that.
enum class Step {
  kOpening,  // a work's first, which finds the maxima
  kLater,    // screens the scores or bets on the old maxima, if the kernel skips them at all
  kIdle,     // the group sees nothing in this work, but must keep taking its turns
};

template <typename Config>
class ForwardConsumer : public Consumer<Config> {
  using Base = Consumer<Config>;
  using Base::group, Base::params_, Base::rows_of, Base::shared_, Base::tile_;
  using Element = typename Config::Element;
  using Scores = Fragment<Config::kColumns>;
  using Probs = Operand<Config::kColumns>;
  using RowTotal = typename OnlineSoftmax<Config>::RowTotal;
  static constexpr bool kScreens = OnlineSoftmax<Config>::kMayScreen;
  // The scores outlive a softmax that skips the maxima, so its probabilities need room beside those
  // that P V is reading. Where there is none, the softmax waits for P V and the other groups fill
  // the gap.
  static constexpr bool kHasRoomBesideValues =
      Config::kHeadV / 2 + Config::kColumns + 32 <= Config::kConsumerRegisters;
  // P V ends soon after the scores arrive. A kernel that screens has enough to do until then, and
  // waiting spares it a copy of the probabilities.
  static constexpr bool kOverlapsValues =
      !Config::kSkipsRowMax || (kHasRoomBesideValues && !kScreens);
  static constexpr bool kFoldsDescales =
      Config::kEncoding != Encoding::kWide && Config::kSkipsRowMax && !Config::kServed;
  // The maxima can be found before that wait, where no feature takes up the registers.
  static constexpr bool kMaxOverlapsValues =
      !kOverlapsValues && (kScreens || (!Config::kServed && !kFoldsDescales));
  // With two steps in the loop, the two sets of probabilities trade roles and are never copied.
  // That pays in 8 bits, where the softmax sets the pace. The longer code slows brief calls.
  static constexpr bool kAlternates =
      kFoldsDescales && Config::kMultipliesBytes && Config::kHeadV <= 128;
  // Each of these two orders gains its kernel 2%, and the other nothing.
  static constexpr bool kReleasesKeysLate =
      kAlternates && Config::kEncoding == Encoding::kE4m3 && Config::kFirstStages > 2;
  static constexpr bool kHoldsTurn = kAlternates && Config::kEncoding == Encoding::kInt8;
  // A group may skip the softmax of a tile that it does not see, but the test slows the step, and
  // square tiles are seldom hidden past the first. ptxas runs out of registers if a kernel that
  // alternates has the test, or if one that widens keys lacks it.
  static constexpr bool kSkipsFirstTile = !kAlternates;
  static constexpr bool kSkipsLaterTiles =
      Config::kRows != Config::kColumns || Config::kPass == Pass::kDecode || Config::kWidensKeys;
  // While the next scores are awaited, the release's fence costs nothing. Dropout uses that time,
  // and a float32 bias has too few buffers to wait.
  static constexpr bool kReleasesBiasLate =
      !Config::may_have(kDropout) && !Config::may_have(kFloat32Bias);
  // In these tiles a bet that is won takes 3% to 7% less than screening, so it has its own loop.
  static constexpr bool kBetsFirst =
      kScreens && Config::kPass == Pass::kForward &&
      Config::kRows * Config::kColumns >= 128 * 128 &&
      (Config::kHeadQk == 48 || Config::kHeadQk == 64 || Config::kHeadQk == 128);
  // What a lost bet takes from a warp's winnings. A won bet adds 1.
  static constexpr int kStake = 16;
  // A bet exponentiates these columns before it waits for P V to free the probabilities' registers.
  static constexpr int kEarlyColumns = kHasRoomBesideValues ? 48 : 0;
  // A work's statistics can be written while its last P V runs. That gains up to 3% where the
  // softmax sets the pace. It costs 1% where the tensor cores do, with dropout, or if precise.
  static constexpr bool kFinishesRowsEarly = Config::kPass == Pass::kForward && !Config::kPrecise &&
                                             !Config::may_have(kDropout) &&
                                             (Config::kGroups > 2 || Config::kServed || kBetsFirst);
  static constexpr bool kSumsByProduct = Config::kPrecise && Config::kHasOnes;

 public:
  TE_DEVICE ForwardConsumer(const Params& params, Storage<Config>& shared, int warp)
      : Base(params, shared, warp), turns_(group()) {}

  TE_DEVICE void run() {
    for (;; ++item_) {
      const Work& work = shared_.works.wait(item_);
      if (!work.exists()) break;
      TileWalk<Config> walk(params_, work, work.head);
      const LaneRows rows = rows_of(work, work.head);
      const RowDescales<Config> descales(params_, work, rows);
      shared_.held_ring[group()].wait(item_);
      reach_ = Base::reach_of(work);
      step<Step::kOpening>(work, rows, descales, walk.at_least_one_tile(), probs_, probs_);
      if (kSkipsFirstTile && !kSkipsLaterTiles && reach_.any.empty()) {
        while (!walk.done()) step<Step::kIdle>(work, rows, descales, walk, probs_, probs_);
      }
      if constexpr (kBetsFirst) {
        bet_or_screen(work, rows, descales, walk);
      } else {
        take_later_steps(work, rows, descales, walk);
      }
    }
    if (item_ == 0) return;
    turns_.wait();
    start_values(probs_);
    turns_.pass();
    const RowTotal total = finish_previous_rows();
    await_values();
    store_previous_work(softmax_, total);
  }

 private:
  TE_DEVICE void take_later_steps(const Work& work, const LaneRows& rows,
                                  const RowDescales<Config>& descales, TileWalk<Config>& walk) {
    while (!walk.done()) {
      if constexpr (kAlternates) {
        Probs probs;
        step<Step::kLater>(work, rows, descales, walk, probs_, probs);
        if (walk.done()) {
          probs_ = distinct_copy(probs);
          break;
        }
        step<Step::kLater>(work, rows, descales, walk, probs, probs_);
      } else {
        step<Step::kLater>(work, rows, descales, walk, probs_, probs_);
      }
    }
  }

  // The walk goes leftwards, through masked tiles, unmasked ones, and perhaps masked ones again.
  // The masked ones are always screened.
  TE_DEVICE void bet_or_screen(const Work& work, const LaneRows& rows,
                               const RowDescales<Config>& descales, TileWalk<Config>& walk) {
    static_assert(!Config::kHoles, "or any tile might need a mask");
    const Range unmasked = reach_.all;
    for (int screened_from = unmasked.end - Config::kColumns + 1;; screened_from = 0) {
      while (walk.has_tile_from(screened_from)) {
        step<Step::kLater>(work, rows, descales, walk, probs_, probs_);
      }
      if (walk.done()) break;
      if (!group_should_bet()) continue;
      const int first_column = walk.column();
      for (; walk.column() >= unmasked.begin; walk.advance()) {
        betting_step({params_, work, rows, walk.column(), false}, descales);
      }
      winnings_ += (first_column - walk.column()) / Config::kColumns;
      if (walk.done()) break;
    }
  }

  // A block is slowest when some groups bet and others screen, so all of them give up together.
  TE_DEVICE bool group_should_bet() {
    if (winnings_ < 0 || softmax_.is_spread_widely()) shared_.works.give_up_betting();
    return !any_in_group(group(), shared_.works.has_given_up_betting() | !softmax_.is_settled());
  }

  // A later step without masks or features. The next product waits for it, so even a branch that
  // skips them would slow the kernel.
  TE_DEVICE void betting_step(const ScoreTile& tile, const RowDescales<Config>& descales) {
    static_assert(Config::kStoresByTma, "or the last step would have to release Q");
    KeyProduct<Config> product(descales);
    start_products(product, probs_);
    turns_.pass();
    product.await();
    shared_.first_ring.release(tile_);
    Scores scores = product.descaled();
    const auto make_room = [&] { finish_values(probs_); };
    if (!softmax_.template try_bet<kEarlyColumns>(params_.constants, scores, probs_, make_room)) {
      softmax_.update(tile, *this, {}, scores, probs_, [] {});
      rescale<false>();
      winnings_ -= kStake;
    }
    out_is_live_ = true;
    ++tile_;
  }

  template <Step kStep>
  TE_DEVICE void step(const Work& work, const LaneRows& rows, const RowDescales<Config>& descales,
                      TileWalk<Config>& walk, Probs& previous_probs, Probs& next_probs) {
    constexpr bool kOpensWork = kStep == Step::kOpening;
    const ScoreTile tile{params_, work, rows, walk.column(), walk.needs_mask(reach_)};
    const bool is_hidden =
        kStep == Step::kIdle ||
        ((kOpensWork ? kSkipsFirstTile : kSkipsLaterTiles) && walk.is_hidden(reach_));
    walk.advance();
    // The block's very first step multiplies no real values, and its result is dropped.
    const bool has_previous = !kOpensWork || item_ > 0;

    KeyProduct<Config> product(descales);
    start_products(product, previous_probs, has_previous);
    if (!kHoldsTurn) turns_.pass();
    KeepSigns<Config, Config::kColumns> kept;
    Base::draw_while_waiting(tile, kept);
    if (kReleasesBiasLate && has_previous) Base::release_bias(tile_ - 1);
    RowTotal previous_total;
    if (kOpensWork && has_previous) previous_total = finish_previous_rows();
    Base::await_bias();

    product.await();
    if (kHoldsTurn) turns_.pass();
    if (!kReleasesKeysLate) shared_.first_ring.release(tile_);
    if (!Config::kStoresByTma && walk.done()) shared_.held_ring[group()].release(item_);
    if (!kOverlapsValues && !kMaxOverlapsValues) finish_values(previous_probs, has_previous);
    const auto make_room = [&] {
      if (kMaxOverlapsValues) finish_values(previous_probs, has_previous);
    };

    const OnlineSoftmax<Config> previous_softmax = softmax_;
    if (kOpensWork) softmax_ = {};
    Probs probs;
    bool moved = !is_hidden;
    if (is_hidden) {
      make_room();
      probs = {};
    } else if constexpr (kScreens && !kOpensWork) {
      Scores scores = product.descaled();
      moved = softmax_.update_after_screening(tile, *this, kept, scores, probs, make_room);
    } else if constexpr (kFoldsDescales && !kOpensWork) {
      moved = tile.needs_mask || !softmax_.try_bet_descaling(params_.constants, product, probs);
      if (moved) {
        Scores scores = product.descaled();
        softmax_.update(tile, *this, kept, scores, probs, make_room);
      }
    } else if constexpr (Config::kSkipsRowMax && !kOpensWork) {
      Scores scores = product.descaled();
      moved = softmax_.update_with_stale_max(tile, *this, kept, scores, probs, make_room);
    } else {
      Scores scores = product.descaled();
      softmax_.update(tile, *this, kept, scores, probs, make_room);
    }
    if (!kReleasesBiasLate) Base::release_bias(tile_);
    if (kReleasesKeysLate) shared_.first_ring.release(tile_);

    if (kOverlapsValues) finish_values(previous_probs, has_previous), pin(probs);
    next_probs = kOverlapsValues && &next_probs == &previous_probs ? distinct_copy(probs) : probs;
    if (!kOpensWork) {
      if (moved) rescale<kScreens>();
    } else if (has_previous) {
      store_previous_work(previous_softmax, previous_total);
    }
    out_is_live_ = !kOpensWork;

    if (Base::may_have_holes(work.columns, tile.column)) {
      shared_.second_ring.wait(tile_);
      Base::clear_holes(work.columns, tile.column, shared_.second[tile_ % Config::kSecondStages]);
    }
    ++tile_;
  }

  // Takes a turn, which the caller passes on, for this tile's Q K^T and the previous tile's P V.
  TE_DEVICE void start_products(KeyProduct<Config>& product, Probs& previous_probs,
                                bool has_previous = true) {
    shared_.first_ring.wait(tile_);
    turns_.wait();
    product.start(shared_.held_first[item_ % Config::kHeldStages][group()], shared_,
                  tile_ % Config::kFirstStages);
    start_values(previous_probs, has_previous);
  }

  TE_DEVICE void start_values(Probs& probs, bool are_real = true) {
    if (are_real) shared_.second_ring.wait(tile_ - 1);
    // One instruction may not have more registers than the block's threads start with.
    constexpr int kParts = Config::kHeadV == 256 && Config::kThreads > 3 * kGroupThreads ? 2 : 1;
    const auto& values = shared_.second[(tile_ - 1) % Config::kSecondStages];
    if constexpr (kSumsByProduct) {
      multiply_and_sum<Element>(out_, row_sums_, probs, values, shared_.ones[0], out_is_live_);
    } else {
      multiply<typename Config::Probability, kParts>(out_, probs, values, out_is_live_);
    }
  }

  TE_DEVICE void await_values() {
    await_products<0>(out_);
    if constexpr (kSumsByProduct) pin(row_sums_);
  }

  TE_DEVICE void finish_values(Probs& probs, bool are_real = true) {
    await_values(), pin(probs);
    if (are_real) shared_.second_ring.release(tile_ - 1);
  }

  template <bool kHasMoved>
  TE_DEVICE void rescale() {
    softmax_.template rescale<kHasMoved>(out_);
    if constexpr (kSumsByProduct) softmax_.template rescale<kHasMoved>(row_sums_);
  }

  TE_DEVICE RowTotal finish_previous_rows() const {
    if constexpr (!kFinishesRowsEarly) return {};
    const Work& work = shared_.works.at(item_ - 1);
    return softmax_.finish_rows(params_, work, rows_of(work, work.head));
  }

  TE_DEVICE void store_previous_work(OnlineSoftmax<Config> softmax, RowTotal total) {
    if constexpr (kSumsByProduct) softmax.take_rounded_sums(row_sums_);
    const Work& work = shared_.works.at(item_ - 1);
    const LaneRows rows = rows_of(work, work.head);
    if constexpr (Config::kWidensValues) {
      out_.for_each([&](float& value, int, int) { value *= work.value_descale; });
    }
    if constexpr (Config::kPass == Pass::kDecode) {
      softmax.store(params_, work, rows, out_);
    } else {
      if constexpr (!kFinishesRowsEarly) total = softmax.finish_rows(params_, work, rows);
      store_output(work, rows, softmax.normalise(params_, work, rows, total, out_));
    }
    shared_.works.release(item_ - 1);
  }

  TE_DEVICE void store_output(const Work& work, const LaneRows& rows,
                              const Operand<Config::kHeadV>& result) {
    if constexpr (Config::kStoresByTma) {
      shared_.held_first[(item_ - 1) % Config::kHeldStages][group()].store_operand(
          result, Base::strip_in_group());
      fence_async_proxy();
      shared_.held_ring[group()].release(item_ - 1);
    } else {
      store_rows<Element>(result, params_.outputs.out, work.rows, rows, work.rows.real.end);
    }
  }

  const std::conditional_t<(Config::kGroups > 1), Turns<Config::kGroups>, NoTurns> turns_;
  uint32_t item_ = 0;  // works so far
  Reach reach_;
  Fragment<Config::kHeadV> out_ = {};
  Fragment<8> row_sums_ = {};  // of the rounded probabilities
  bool out_is_live_ = false;   // or else the next P V overwrites it
  int winnings_ = kStake;      // of this warp; below 0, the block gives up betting
  Probs probs_ = {};
  OnlineSoftmax<Config> softmax_;
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    forward_kernel(const __grid_constant__ Params params, const __grid_constant__ TensorMaps maps) {
  run_block<Config, ForwardConsumer<Config>>(params, maps);
}

}  // namespace te_attn::flash::sm90
