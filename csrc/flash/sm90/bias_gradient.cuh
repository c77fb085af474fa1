// The bias pass on wgmma, for a bias that TMA can read.
//
// No operand outlives one contributor, so all four are streamed through one ring, a slab of the
// head at a time. That lets every head size have the largest tile, and L2 is what limits this pass.
#pragma once

#include "flash/sm90/products.cuh"
#include "flash/sm90/staged_bias.cuh"
#include "flash/tile/bias_gradient.cuh"

namespace te_attn::flash::sm90 {

template <typename HeadSizes, typename Features>
struct BiasConfig : TileConfig<HeadSizes, Features, Pass::kDbias, 2 * kGroupRows, 128> {
  static constexpr int kConsumerWarps = 2 * kGroupWarps, kThreads = 3 * kGroupThreads;
  static constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;
  static constexpr int kBiasStages = 2;
  // The slabs of q and k come first, and then those of dout and v.
  static constexpr int kScoreSlabs = HeadSizes::kHeadQk / kSlabColumns;
  static constexpr int kSlabs = kScoreSlabs + HeadSizes::kHeadV / kSlabColumns;
};

// Some of one tile's contributors.
struct Listing {
  static constexpr int kMost = 16;

  Work works[kMost];
  uint32_t visible;  // a bit for each of the works that has a score to add
  int own[4];        // the tile's place
  bool exists, is_last;

  template <typename Visit>
  TE_DEVICE void for_each_visible(Visit visit) const {
    for (uint32_t left = warp_uniform(visible); left; left &= left - 1) {
      visit(works[__ffs(left) - 1]);
    }
  }
};

template <typename Config>
struct BiasStorage {
  static constexpr int kSlabStages = 4, kListings = 4;

  struct SlabPair {
    SharedTile<kGroupRows, kSlabColumns> rows[2];
    SharedTile<Config::kColumns, kSlabColumns> columns;
  };
  SlabPair slabs[kSlabStages];
  SharedTile<Config::kRows, Config::kColumns> bias[Config::kBiasStages];
  Listing listings[kListings];

  Ring<kSlabStages> slab_ring;
  Ring<Config::kBiasStages> bias_ring;
  Ring<kListings> listing_ring;

  TE_DEVICE void init_barriers() {
    slab_ring.init(Config::kConsumerWarps);
    bias_ring.init(Config::kConsumerWarps);
    listing_ring.init(Config::kConsumerWarps + 1);
  }

  template <typename Visit>
  TE_DEVICE void for_each_listing(Visit visit) {
    for (uint32_t item = 0;; ++item) {
      listing_ring.wait(item);
      const Listing& listing = listings[item % kListings];
      if (!listing.exists) return;
      visit(listing);
      listing_ring.release(item);
    }
  }
};

// Run by one warp, whose lanes describe a contributor each.
template <typename Config>
TE_DEVICE void list_contributors(const Params& params, BiasStorage<Config>& shared) {
  const int* size = params.gradients.dbias.size;
  const unsigned tiles =
      size[0] * size[1] * ceil_div(size[2], Config::kRows) * ceil_div(size[3], Config::kColumns);
  uint32_t item = 0;
  const auto publish = [&](auto fill) {
    shared.listing_ring.acquire(item);
    fill(shared.listings[item % shared.kListings]);
    shared.listing_ring.publish(item++);
  };

  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Contributors from = contributors_of<Config>(params, tile);
    for (int first = 0; first < from.count(); first += Listing::kMost) {
      publish([&](Listing& listing) {
        bool is_visible = false;
        if (lane_index() < smaller(Listing::kMost, from.count() - first)) {
          Work& work = listing.works[lane_index()];
          describe_contributor<Config>(params, from, first + lane_index(), work);
          is_visible = !work.visited.empty();
        }
        const uint32_t visible = __ballot_sync(kAllLanes, is_visible);
        if (lane_index() > 0) return;
        listing.visible = visible;
        TE_UNROLL
        for (int axis = 0; axis < 4; ++axis) listing.own[axis] = from.own[axis];
        listing.exists = true;
        listing.is_last = first + Listing::kMost >= from.count();
      });
    }
  }
  publish([](Listing& listing) {
    if (lane_index() == 0) listing.exists = false;
  });
}

// Run by one warp.
template <typename Config>
class BiasLoader {
 public:
  TE_DEVICE BiasLoader(const Params& params, const TensorMaps& maps, BiasStorage<Config>& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  TE_DEVICE void run() {
    shared_.for_each_listing([&](const Listing& listing) {
      if (listing.visible) load_bias(listing.own);
      listing.for_each_visible([&](const Work& work) {
        TE_NO_UNROLL
        for (int slab = 0; slab < Config::kSlabs; ++slab) load_slabs(work, slab);
      });
    });
  }

 private:
  TE_DEVICE void load_bias(const int (&own)[4]) {
    StagedBias<Config, BiasStorage<Config>>(params_, shared_)
        .load(biases_++, maps_.bias, own[0], own[1], own[2] * Config::kRows,
              own[3] * Config::kColumns);
  }

  TE_DEVICE void load_slabs(const Work& work, int slab) {
    const bool for_scores = slab < Config::kScoreSlabs;
    const int column = (for_scores ? slab : slab - Config::kScoreSlabs) * kSlabColumns;
    const Inputs& inputs = params_.inputs;
    auto& pair = shared_.slabs[slabs_ % shared_.kSlabStages];
    Barrier& landed = shared_.slab_ring.acquire(slabs_++);
    if (!elect_one_lane()) return;
    landed.arrive_expecting(sizeof(pair));
    TE_UNROLL
    for (int group = 0; group < 2; ++group) {
      MappedRows(for_scores ? inputs.q : params_.dout, work.rows, work.head,
                 work.row + group * kGroupRows)
          .copy_to(pair.rows[group], for_scores ? maps_.held_first : maps_.held_second, landed,
                   column);
    }
    MappedRows(for_scores ? inputs.k : inputs.v, work.columns, work.kv_head, work.visited.begin)
        .copy_to(pair.columns, for_scores ? maps_.first : maps_.second, landed, column);
  }

  const Params& params_;
  const TensorMaps& maps_;
  BiasStorage<Config>& shared_;
  uint32_t slabs_ = 0, biases_ = 0;  // so far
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
    const ScoreTile tile{params_, work, lane_rows<Config>(params_, work, row_in_tile(), work.head),
                         column, hides_some(params_, work, column, Config::kColumns)};
    RowStatistics statistics;
    statistics.load(params_.queries, scratch_index(params_, work, work.head, tile.rows.index[0]));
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
    differentiate_scores<Config>(tile, statistics, *this, kept, probs, grads, [&] {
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
  if (threadIdx.x == 0) {
    shared.init_barriers();
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < kGroupWarps) {
    give_up_registers<Config::kProducerRegisters>();
    if (warp == 0) list_contributors(params, shared);
    if (warp == 1) BiasLoader<Config>(params, maps, shared).run();
  } else {
    take_registers<Config::kConsumerRegisters>();
    BiasConsumer<Config>(params, shared, warp - kGroupWarps).run();
  }
}

}  // namespace te_attn::flash::sm90
