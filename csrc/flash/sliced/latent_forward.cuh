// The forward for a latent cache, whose values are its keys' first columns. Each tile is loaded
// once and serves both products. Three are at hand: while one gets its softmax, the next is
// multiplied by the queries, and the one after that arrives.
#pragma once

#include "flash/sliced/forward_rows.cuh"

namespace te_attn::flash::sliced {

template <typename Config>
struct LatentStorage {
  static constexpr int kStages = 3;
  static_assert(!Config::kIsSplit, "nothing here splits float32");

  Streamed<Config, Config::kSliceQk> tiles[kStages];
  typename Held<Config, Config::kSliceQk>::Storage q;
  Exchange<Config> exchange;
  Work work;
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    latent_forward_kernel(const __grid_constant__ Params params) {
  constexpr int kStages = LatentStorage<Config>::kStages;
  auto& shared = shared_storage<LatentStorage<Config>>();
  const Work& work = describe_in_shared<Config>(params, shared.work);
  if (!work.exists()) return;

  ForwardRows<Config> rows(params, work);
  TileWalk<Config> walk(params, work, work.head), ahead(walk);
  const auto copy_next_tile = [&](int stage) {
    if (ahead.done()) return;
    start_copying_columns<Config>(shared.tiles[stage], params.inputs.k, params, work,
                                  ahead.column());
    ahead.advance();
  };
  if (!walk.done()) {
    Held<Config, Config::kSliceQk> queries(shared.q);
    copy_next_tile(0);
    start_copying_queries<Config>(queries, params, work);
    await_tiles<Config>();
    auto scores = share_of_scores<Config>(queries, shared.tiles[0], [&] { copy_next_tile(1); });

    for (int stage = 0; !walk.done(); walk.advance(), stage = (stage + 1) % kStages) {
      typename ForwardRows<Config>::Probs probs;
      await_tiles<Config>();
      // After the last tile this product is of stale data, and is dropped.
      scores = share_of_scores<Config>(queries, shared.tiles[(stage + 1) % kStages], [&] {
        copy_next_tile((stage + 2) % kStages);
        shared.exchange.add_up(scores);
        probs = rows.weigh(scores, walk.column(), walk.needs_mask());
        rows.rescale();
      });
      add_product<Config>(rows.out, probs, shared.tiles[stage]);
    }
  }
  rows.store();
}

}  // namespace te_attn::flash::sliced
