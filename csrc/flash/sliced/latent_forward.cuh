// The forward for a latent cache, whose values are its keys' first columns. Each tile is loaded
// once and serves both products. Three are at hand: while one gets its softmax, the one before is
// multiplied by its probabilities, and the next arrives.
#pragma once

#include "flash/sliced/forward_rows.cuh"

namespace te_attn::flash::sliced {

// A copy from memory would take longer than a step, so tiles go to L2 this many steps ahead.
constexpr int kPrefetchedTiles = 3;

template <typename Config>
struct LatentStorage {
  static constexpr int kStages = 3;
  static_assert(!Config::kIsSplit, "nothing here splits float32");

  Streamed<Config, Config::kSliceQk> tiles[kStages];
  typename Held<Config, Config::kSliceQk>::Storage q;
  Exchange<Config> exchange;
  Work work;
};

// Takes a tile's place in a copy, and only brings its rows into the L2 cache.
template <typename Config>
struct Prefetch {
  template <typename RowAt>
  TE_DEVICE void start_copying(const Tensor& tensor, RowAt row_at) {
    constexpr int kLanes = Config::kThreads / Config::kColumns, kLineColumns = 64;
    const auto* row = row_at(threadIdx.x / kLanes % Config::kColumns);
    TE_UNROLL
    for (int first = 0; first < Config::kHeadQk; first += kLanes * kLineColumns) {
      const int column = first + threadIdx.x % kLanes * kLineColumns;
      if (row && column < tensor.size[3])
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
    }
  }
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    latent_forward_kernel(const __grid_constant__ Params params) {
  using Storage = LatentStorage<Config>;
  auto& shared = shared_storage<Storage>();
  const Work& work = describe_in_shared<Config>(params, shared.work);
  if (!work.exists()) return;

  const auto start = [&](auto&& target, int column) {
    if (column < work.visited.begin) return;
    start_copying_columns<Config>(target, params.inputs.k, params, work, column);
  };
  ForwardRows<Config> rows(params, work);
  TileWalk<Config> walk(params, work, work.head);
  if (!walk.done()) {
    Held<Config, Config::kSliceQk> queries(shared.q);
    start(shared.tiles[0], walk.column());
    start_copying_queries<Config>(queries, params, work);

    typename ForwardRows<Config>::Probs probs = {}, next_probs;
    int previous = 0;
    for (int stage = 0; !walk.done(); previous = stage, stage = (stage + 1) % Storage::kStages) {
      const int column = walk.column();
      const bool needs_mask = walk.needs_mask();
      walk.advance();
      await_tiles<Config>();
      start(shared.tiles[(stage + 1) % Storage::kStages], walk.column());
      auto scores = share_of_scores<Config>(queries, shared.tiles[stage], [&] {
        start(Prefetch<Config>{}, column - kPrefetchedTiles * Config::kColumns);
      });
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
