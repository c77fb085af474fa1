// The sliced forward. V streams in during Q K^T, and the next K during P V.
#pragma once

#include "flash/sliced/forward_rows.cuh"

namespace te_attn::flash::sliced {

template <typename Config>
struct ForwardStorage {
  Streamed<Config, Config::kSliceQk> k;
  Streamed<Config, Config::kSliceV> v;
  typename Held<Config, Config::kSliceQk>::Storage q;
  Exchange<Config> exchange;
  Work work;
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    forward_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<ForwardStorage<Config>>();
  const Work& work = describe_in_shared<Config>(params, shared.work);
  if (!work.exists()) return;

  Held<Config, Config::kSliceQk> queries(shared.q);
  TileWalk<Config> walk(params, work, work.head);
  const auto start_keys = [&] {
    if (walk.done()) return;
    start_copying_columns<Config>(shared.k, params.inputs.k, params, work, walk.column());
  };
  if (!walk.done()) {
    start_keys();
    start_copying_queries<Config>(queries, params, work);
    await_own_copies();
    queries.split_in_place();
  }

  ForwardRows<Config> rows(params, work);
  while (!walk.done()) {
    const int column = walk.column();
    const bool needs_mask = walk.needs_mask();
    walk.advance();
    const auto start_values = [&] {
      start_copying_columns<Config>(shared.v, params.inputs.v, params, work, column);
    };

    await_tiles<Config>(shared.k);
    auto scores = share_of_scores<Config>(queries, shared.k, start_values);
    shared.exchange.add_up(scores);
    auto probs = rows.weigh(scores, column, needs_mask);
    rows.rescale();

    if (await_tile<Config, true>(shared.v)) {
      add_faint_values<Config>(rows.out, probs, shared.v, start_values);
    }
    add_product<Config>(rows.out, probs, shared.v, start_keys);
  }
  rows.store();
}

}  // namespace te_attn::flash::sliced
