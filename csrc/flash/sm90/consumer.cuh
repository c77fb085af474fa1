// What the computing warpgroups of every pass have in common, and how a block starts them.
#pragma once

#include "flash/sm90/producer.cuh"
#include "flash/sm90/products.cuh"
#include "flash/sm90/roles.cuh"

namespace te_attn::flash::sm90 {

template <typename Config>
class Consumer {
 public:
  TE_DEVICE Consumer(const Params& params, Storage<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // This object is its pass's source of bias.
  TE_DEVICE void add_to(const ScoreTile& tile, Fragment<Config::kColumns>& scores) const {
    if constexpr (Config::kCanStageBias) {
      if (stages_bias()) {
        staged_bias().add_to(tile_, 16 * warp_, scores);
        return;
      }
    }
    if constexpr (Config::kGeneral || !Config::kCanStageBias)
      GlobalBias<Config>{}.add_to(tile, scores);
  }

 protected:
  TE_DEVICE bool stages_bias() const { return !Config::kGeneral || params_.stages_bias; }
  TE_DEVICE StagedBias<Config, Storage<Config>> staged_bias() const { return {params_, shared_}; }
  TE_DEVICE void await_bias() const {
    if constexpr (Config::kCanStageBias) {
      if (stages_bias()) staged_bias().wait(tile_);
    }
  }
  TE_DEVICE void release_bias(uint32_t tile) const {
    if constexpr (Config::kCanStageBias) {
      if (stages_bias()) staged_bias().release(tile);
    }
  }

  // Dropout needs no scores, so it is drawn while their product runs.
  template <typename Kept>
  TE_DEVICE void draw_while_waiting(const ScoreTile& tile, Kept& kept) const {
    if constexpr (Config::may_have(kDropout)) {
      kept.draw(tile);
      kept.pin();
      // This never waits. Its branch stops ptxas from moving the wait for the product up here.
      if (!Config::kGeneral) shared_.first_ring.wait(tile_);
    }
  }

  TE_DEVICE int group() const { return warp_ / kGroupWarps; }
  TE_DEVICE int strip_in_group() const { return 16 * (warp_ % kGroupWarps); }
  TE_DEVICE int row_in_tile() const { return 16 * warp_ + lane_row(); }
  TE_DEVICE LaneRows rows_of(const Work& work, int head) const {
    return lane_rows<Config>(params_, work, row_in_tile(), head);
  }

  // A copy in uniform registers, since shared memory answers slowly while wgmma reads it.
  TE_DEVICE Reach reach_of(const Work& work) const {
    const auto uniform = [](Range range) {
      return Range{warp_uniform(range.begin), warp_uniform(range.end)};
    };
    const Reach reach = work.reach[group()];
    return {uniform(reach.any), uniform(reach.all)};
  }

  TE_DEVICE bool may_have_holes(const Side& side, int first_row) const {
    return Config::has(kMasks, params_.features) && first_row < side.solid_from;
  }

  // Zeroes the rows that a padding mask hides, since 0 times whatever they hold might be NaN. Each
  // group does all of it, so none waits for another.
  template <typename... Tiles>
  TE_DEVICE void clear_holes(const Side& side, int first_row, Tiles&... tiles) const {
    const int row = threadIdx.x % kGroupThreads;
    if (((row < Tiles::kRows) && ...) && !side.is_real<true>(first_row + row)) {
      (tiles.clear_row(row), ...);
    }
    fence_async_proxy();
    sync_group(group());
  }

  const Params& params_;
  Storage<Config>& shared_;
  const int warp_;     // among the consumers
  uint32_t tile_ = 0;  // streamed tiles so far
};

template <typename Config, typename PassConsumer>
TE_DEVICE void run_block(const Params& params, const TensorMaps& maps) {
  auto& shared = shared_storage<Storage<Config>>();
  if (threadIdx.x == 32) prefetch_maps(maps.held_first, maps.first, maps.second);
  // The pass for dv follows that for dk, unless a kernel prepares its schedule. It starts only when
  // every block of that pass has waited for the pass for dq, which made the statistics.
  const bool follows_dk =
      Config::kPass == Pass::kDv && !params.schedule.list && !params.schedule.next_work;
  take_roles<Config>(
      shared, [&](int warp) { Producer<Config>(params, maps, shared).run(warp); },
      [&](int warp) { PassConsumer(params, shared, warp).run(); }, !follows_dk);
}

}  // namespace te_attn::flash::sm90
