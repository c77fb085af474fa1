// What both sliced forwards have: the loads of queries and keys, and the rows' softmax and output.
#pragma once

#include "flash/sliced/config.cuh"
#include "flash/sliced/products.cuh"
#include "flash/tile/pages.cuh"
#include "flash/tile/softmax.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sliced {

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

// A warp's 16 queries, and its slice of their output.
template <typename Config>
class ForwardRows {
  using Softmax = OnlineSoftmax<Config>;

 public:
  using Probs = typename Softmax::Probs;

  Fragment<Config::kSliceV> out = {};

  TE_DEVICE ForwardRows(const Params& params, const Work& work) : params_(params), work_(work) {
    rows_ = lane_rows<Config>(params, work, Config::strip_row() + lane_row(), work.head);
  }

  // Turns the products of the tile at `column` into probabilities.
  TE_DEVICE Probs weigh(Fragment<Config::kColumns>& products, int column, bool needs_mask) {
    const ScoreTile tile{params_, work_, rows_, column, needs_mask};
    typename Softmax::Kept kept;
    Probs probs;
    kept.draw(tile);
    softmax_.update(tile, GlobalBias<Config>{}, kept, products, probs, [] {});
    return probs;
  }
  // Readies `out` for the latest probabilities.
  TE_DEVICE void rescale() { softmax_.rescale(out); }

  TE_DEVICE void store() const {
    softmax_.store(params_, work_, rows_, out, Config::slice() * Config::kSliceV);
  }

 private:
  const Params& params_;
  const Work& work_;
  LaneRows rows_;
  Softmax softmax_;
};

}  // namespace te_attn::flash::sliced
