// The sliced forward. V streams in during Q K^T, and the next K during P V. If the values lie in
// the keys, the next tile streams in during both.
#pragma once

#include "flash/sliced/config.cuh"
#include "flash/sliced/products.cuh"
#include "flash/tile/pages.cuh"
#include "flash/tile/softmax.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sliced {

template <typename Config>
struct ForwardStorage {
  static constexpr bool kValuesInKeys = Config::kValuesInKeys;

  Streamed<Config, Config::kSliceQk> k[kValuesInKeys ? 2 : 1];
  std::conditional_t<kValuesInKeys, Absent, Streamed<Config, Config::kSliceV>> v;
  typename Held<Config, Config::kSliceQk>::Storage q;
  Exchange<Config> exchange;
  Work work;
};

template <typename Config, typename Queries>
TE_DEVICE void start_copying_queries(Queries& queries, const Params& params, const Work& work) {
  const Tensor& q = params.inputs.q;
  queries.start_copying(q, [&](int row) {
    const LaneRows rows = lane_rows<Config>(params, work, row, work.head);
    return work.rows.is_real<Config::kHoles>(rows.index[0])
               ? work.rows.row_of<typename Config::Element>(q, rows.index[0], rows.head[0])
               : nullptr;
  });
}

// Keys or values. In a paged cache, a page that no query sees may hold anything.
template <typename Config, typename Tile>
TE_DEVICE void start_copying_columns(Tile& tile, const Tensor& tensor, const Params& params,
                                     const Work& work, int column) {
  if (!Config::kGeneral || !params.inputs.page_table) {
    start_copying_rows<Config>(tile, tensor, work.columns, work.kv_head, column);
    return;
  }
  tile.start_copying(tensor, [&](int row) {
    row += column;
    return work.seen.contains(row) && work.columns.is_real<Config::kHoles>(row)
               ? page_holding(params, work, row)
                     .row_of<typename Config::Element>(tensor, row, work.kv_head)
               : nullptr;
  });
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    forward_kernel(const __grid_constant__ Params params) {
  using Softmax = OnlineSoftmax<Config>;
  auto& shared = shared_storage<ForwardStorage<Config>>();
  const Work& work = describe_in_shared<Config>(params, shared.work);
  if (!work.exists()) return;

  const Inputs& inputs = params.inputs;
  const LaneRows rows =
      lane_rows<Config>(params, work, Config::strip_row() + lane_row(), work.head);
  Held<Config, Config::kSliceQk> queries(shared.q);
  TileWalk<Config> walk(params, work, work.head);
  const auto start_copying_keys = [&](int stage) {
    if (walk.done()) return;
    start_copying_columns<Config>(shared.k[stage], inputs.k, params, work, walk.column());
  };
  if (!walk.done()) {
    start_copying_keys(0);
    start_copying_queries<Config>(queries, params, work);
    await_own_copies();
    queries.split_in_place();
  }

  Fragment<Config::kSliceV> out = {};
  Softmax softmax;
  for (int stage = 0; !walk.done(); stage ^= Config::kValuesInKeys) {
    const ScoreTile tile{params, work, rows, walk.column(), walk.needs_mask()};
    walk.advance();

    await_tiles<Config>(shared.k[stage]);
    if constexpr (Config::kValuesInKeys) {
      start_copying_keys(stage ^ 1);
    } else {
      start_copying_columns<Config>(shared.v, inputs.v, params, work, tile.column);
    }
    auto scores = multiply_by_transpose(queries, shared.k[stage], shared.exchange);
    typename Softmax::Kept kept;
    typename Softmax::Probs probs;
    kept.draw(tile);
    softmax.update(tile, GlobalBias<Config>{}, kept, scores, probs, [] {});
    softmax.rescale(out);

    if constexpr (Config::kValuesInKeys) {
      add_product<Config>(out, probs, shared.k[stage]);
    } else {
      await_tiles<Config>(shared.v);
      start_copying_keys(stage);
      add_product<Config>(out, probs, shared.v);
    }
  }

  const int first_column = Config::slice() * Config::kSliceV;
  if (Config::kPass == Pass::kDecode && params.parts.out) {
    softmax.store_part(params, work, rows, out, first_column);
  } else {
    store_rows<typename Config::Element>(softmax.finish(params, work, rows, out, first_column),
                                         params.outputs.out, work.rows, rows, work.rows.real.end,
                                         first_column);
  }
}

}  // namespace te_attn::flash::sliced
