// The forward for a latent cache, whose values are its keys' first columns. Each tile is loaded
// once and serves both products. Three are at hand: while one gets its softmax, the one before is
// multiplied by its probabilities, and the next arrives.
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
  using Storage = LatentStorage<Config>;
  auto& shared = shared_storage<Storage>();
  const Work& work = describe_in_shared<Config>(params, shared.work);
  if (!work.exists()) return;

  ForwardRows<Config> rows(params, work);
  TileWalk<Config> walk(params, work, work.head);
  const auto start_keys = [&](int stage) {
    if (walk.done()) return;
    start_copying_columns<Config>(shared.tiles[stage], params.inputs.k, params, work,
                                  walk.column());
  };
  if (!walk.done()) {
    Held<Config, Config::kSliceQk> queries(shared.q);
    start_keys(0);
    start_copying_queries<Config>(queries, params, work);

    typename ForwardRows<Config>::Probs probs = {}, next_probs;
    int previous = 0;
    for (int stage = 0; !walk.done(); previous = stage, stage = (stage + 1) % Storage::kStages) {
      const int column = walk.column();
      const bool needs_mask = walk.needs_mask();
      walk.advance();
      await_tiles<Config>();
      auto scores = share_of_scores<Config>(queries, shared.tiles[stage],
                                            [&] { start_keys((stage + 1) % Storage::kStages); });
      add_product<Config>(rows.out, probs, shared.tiles[previous], [&] {
        shared.exchange.add_up(scores);
        next_probs = rows.weigh(scores, column, needs_mask);
      });
      rows.rescale();
      probs = next_probs;
    }
    add_product<Config>(rows.out, probs, shared.tiles[previous]);
  }
  rows.store();
}

}  // namespace te_attn::flash::sliced
