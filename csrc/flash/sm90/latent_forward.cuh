// Decoding over a latent cache, whose values are its keys' first columns. Each tile is loaded once
// and serves both products. The output is too wide for one warpgroup's registers, so two hold half
// each. The first also makes the probabilities, and passes them to the second.
#pragma once

#include "flash/sm90/config.cuh"
#include "flash/sm90/consumer.cuh"
#include "flash/tile/softmax.cuh"

namespace te_attn::flash::sm90 {

template <typename HeadSizes, typename Features, int kKeyStages>
struct LatentConfig : Config<HeadSizes, Features, Pass::kDecode, 1, 64, Stages<1, kKeyStages, 0>> {
  static constexpr int kConsumerWarps = 2 * kGroupWarps, kThreads = 3 * kGroupThreads;
  static constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;
  static constexpr bool kSkipsRowMax = false;
};

template <typename Config>
class LatentConsumer : public Consumer<Config> {
  using Base = Consumer<Config>;
  using Base::group, Base::params_, Base::shared_, Base::tile_;
  using Element = typename Config::Element;
  using Softmax = OnlineSoftmax<Config>;
  static constexpr int kColumns = Config::kColumns, kHalf = Config::kHeadV / 2;
  using Values = SharedTile<kColumns, kHalf>;

  struct Weights {
    Operand<kColumns> probs;
    float corrections[2];  // of the output so far
  };

 public:
  using Base::Base;

  TE_DEVICE void run() {
    if (group() == 0) {
      shared_.works.for_each([&](const Work& work, uint32_t item) { lead(work, item); });
    } else {
      shared_.works.for_each([&](const Work& work, uint32_t) { follow(work); });
    }
  }

 private:
  TE_DEVICE void lead(const Work& work, uint32_t item) {
    const LaneRows rows = rows_of(work);
    Softmax softmax;
    shared_.held_ring[0].wait(item);
    multiply_values(work, [&](const TileWalk<Config>& walk) {
      Weights weights{{}, {1, 1}};
      if (!walk.is_hidden(work.reach[0])) {
        weights = weigh({params_, work, rows, walk.column(), walk.needs_mask()}, softmax);
      }
      mailbox().send(messages_++, weights);
      return weights;
    });
    shared_.held_ring[0].release(item);
    mailbox().send(messages_++, softmax);
    store(work, softmax);
  }

  TE_DEVICE void follow(const Work& work) {
    multiply_values(work, [&](const TileWalk<Config>&) {
      return mailbox().template receive<Weights>(messages_++);
    });
    store(work, mailbox().template receive<Softmax>(messages_++));
  }

  TE_DEVICE Weights weigh(const ScoreTile& tile, Softmax& softmax) {
    if (Base::may_have_holes(tile.work.columns, tile.column)) {
      Base::clear_holes(tile.work.columns, tile.column, keys());
    }
    Fragment<kColumns> scores;
    multiply_by_transpose<Element>(scores, shared_.held_first[0][0], keys());
    KeepSigns<Config, kColumns> kept;
    Base::draw_while_waiting(tile, kept);
    await_products<0>(scores);
    Operand<kColumns> probs;
    softmax.update(tile, *this, kept, scores, probs, [] {});
    return {probs, {softmax.correction(0), softmax.correction(1)}};
  }

  // Makes this group's half of the output.
  template <typename WeightsOfTile>
  TE_DEVICE void multiply_values(const Work& work, WeightsOfTile weights_of) {
    out_ = {};
    TileWalk<Config> walk(params_, work, work.head);
    for (walk.at_least_one_tile(); !walk.done(); walk.advance(), ++tile_) {
      shared_.first_ring.wait(tile_);
      Weights weights = weights_of(walk);
      rescale_rows(out_, weights.corrections);
      multiply<Element>(out_, weights.probs, reinterpret_cast<const Values*>(&keys())[group()]);
      await_products<0>(out_, weights.probs);
      shared_.first_ring.release(tile_);
    }
  }

  TE_DEVICE void store(const Work& work, const Softmax& softmax) const {
    softmax.store(params_, work, rows_of(work), out_, group() * kHalf);
  }

  TE_DEVICE LaneRows rows_of(const Work& work) const {
    return lane_rows<Config>(params_, work, Base::strip_in_group() + lane_row(), work.head);
  }
  TE_DEVICE auto& keys() const { return shared_.first[tile_ % Config::kFirstStages]; }
  TE_DEVICE auto& mailbox() const { return shared_.mailbox[0]; }

  Fragment<kHalf> out_;
  uint32_t messages_ = 0;
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    latent_forward_kernel(const __grid_constant__ Params params,
                          const __grid_constant__ TensorMaps maps) {
  run_block<Config, LatentConsumer<Config>>(params, maps);
}

}  // namespace te_attn::flash::sm90
