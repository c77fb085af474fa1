// The bias pass on wgmma, for a bias that TMA can read.
#pragma once

#include "flash/sm90/bias_producer.cuh"
#include "flash/sm90/products.cuh"
#include "flash/sm90/roles.cuh"

namespace te_attn::flash::sm90 {

template <typename HeadSizes, typename Features>
struct BiasConfig : TileConfig<HeadSizes, Features, Pass::kDbias, 2 * kGroupRows, 128> {
  static constexpr int kConsumerWarps = 2 * kGroupWarps, kThreads = 3 * kGroupThreads;
  static constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;
  static constexpr int kBiasStages = 2;
  // The slabs of q and k come first, and then those of dout and v.
  static constexpr int kScoreSlabs = HeadSizes::kHeadQk / kSlabColumns;
  static constexpr int kSlabs = kScoreSlabs + HeadSizes::kHeadV / kSlabColumns;
  static_assert(HeadSizes::kHeadQk % kSlabColumns == 0 && HeadSizes::kHeadV % kSlabColumns == 0);
};

template <typename Config>
class BiasConsumer {
  using Scores = Fragment<Config::kColumns>;

 public:
  TE_DEVICE BiasConsumer(const Params& params, BiasStorage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  TE_DEVICE void run() {
    shared_.for_each_listing([&](const Listing& listing) {
      if (listing.visible) {
        staged_bias().wait(biases_);
        listing.for_each_visible([&](const Work& work) { add_contribution(work); });
        staged_bias().release(biases_++);
      }
      if (listing.is_last) {
        store(listing.own);
        sums_ = {};
      }
    });
  }

  // This object is its pass's source of bias.
  TE_DEVICE void add_to(const ScoreTile&, Scores& scores) const {
    staged_bias().add_to(biases_, 16 * warp_, scores);
  }

 private:
  TE_DEVICE StagedBias<Config, BiasStorage<Config>> staged_bias() const {
    return {params_, shared_};
  }
  TE_DEVICE int row_in_tile() const { return 16 * warp_ + lane_row(); }

  TE_DEVICE void add_contribution(const Work& work) {
    const int column = work.visited.begin;
    const LaneRows rows = lane_rows<Config>(params_, work, row_in_tile(), work.head);
    const QueryScratch& scratch = params_.queries;
    RowStatistics statistics;
    statistics.load(scratch.base, scratch.shift, scratch.delta,
                    scratch_index(params_, work, work.head, rows.index[0]));
    const ScoreTile tile{params_, work, rows, column,
                         hides_some(params_, work, column, Config::kColumns)};
    KeepBits<Config, Config::kColumns> kept;
    kept.draw(tile);

    Scores probs, grads;
    TE_UNROLL
    for (int slab = 0; slab < Config::kSlabs; ++slab, ++slabs_) {
      const auto& pair = shared_.slabs[slabs_ % shared_.kSlabStages];
      shared_.slab_ring.wait(slabs_);
      multiply_by_transpose<typename Config::Element>(slab < Config::kScoreSlabs ? probs : grads,
                                                      pair.rows[warp_ / kGroupWarps], pair.columns,
                                                      slab != 0 && slab != Config::kScoreSlabs);
      if (slab == 0) continue;
      await_products<1>();
      shared_.slab_ring.release(slabs_ - 1);
    }
    pin(probs);
    differentiate_scores<Config>(noting_large_scores(tile, statistics), statistics, *this, kept,
                                 probs, grads, [&] {
                                   pin(probs);
                                   await_products<0>(grads);
                                   shared_.slab_ring.release(slabs_ - 1);
                                   if (column < work.columns.solid_from) clear_holes(tile, grads);
                                 });
    add_real_rows(sums_, 0, tile, grads);
  }

  // The values of keys that a padding mask hides may be NaN, which a probability of 0 would keep.
  TE_DEVICE static void clear_holes(const ScoreTile& tile, Scores& grads) {
    const uint32_t* real_bits = tile.work.columns.real_bits + tile.column / 32;
    grads.for_each([&](float& grad, int, int offset) {
      if (!(real_bits[offset / 32] >> lane_column() & 1u << offset % 32)) grad = 0;
    });
  }

  TE_DEVICE void store(const int (&own)[4]) {
    if (has_whole_chunks(params_)) {
      store_in_chunks<Config>(sums_, params_, own, row_in_tile());
    } else if (writes_floats(params_)) {
      store_by_element<float>(own);
    } else {
      store_by_element<typename Config::Element>(own);
    }
  }

  template <typename Value>
  TE_DEVICE void store_by_element(const int (&own)[4]) {
    const Tensor& dbias = params_.gradients.dbias;
    const int query = own[2] * Config::kRows + row_in_tile();
    const int key = own[3] * Config::kColumns + lane_column();
    TE_UNROLL
    for (int half = 0; half < 2; ++half) {
      Value* row = dbias.at<Value>(own[0], own[1], query + 8 * half) + key;
      const int width = query + 8 * half < dbias.size[2] ? dbias.size[3] - key : 0;
      TE_UNROLL
      for (int i = 0; i < Config::kColumns / 4; ++i) {
        const int offset = i / 2 * 8 + i % 2;
        if (offset < width) row[offset] = sums_.at(half, offset) * bias_gradient_scale(params_);
      }
    }
  }

  const Params& params_;
  BiasStorage<Config>& shared_;
  const int warp_;                   // among the consumers
  uint32_t slabs_ = 0, biases_ = 0;  // so far
  Scores sums_ = {};
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    bias_gradient_kernel(const __grid_constant__ Params params,
                         const __grid_constant__ TensorMaps maps) {
  auto& shared = shared_storage<BiasStorage<Config>>();
  const auto produce = [&](int warp) {
    if (warp == 0) list_contributors(params, shared);
    if (warp == 1) BiasLoader<Config>(params, maps, shared).run();
  };
  take_roles<Config>(shared, produce,
                     [&](int warp) { BiasConsumer<Config>(params, shared, warp).run(); });
}

}  // namespace te_attn::flash::sm90
