// The bias pass's shared memory, and the two warps that fill it.
//
// No operand outlives one contributor, so all four are streamed through one ring, a slab of the
// head at a time. That lets every head size have the largest tile, and L2 is what limits this pass.
#pragma once

#include "flash/sm90/staged_bias.cuh"
#include "flash/tile/bias_gradient.cuh"

namespace te_attn::flash::sm90 {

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

}  // namespace te_attn::flash::sm90
