// The forward on mma.sync. Q is loaded once; V streams in during Q K^T, and the next K during P V.
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/tile/softmax.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm80 {

template <typename Config>
struct ForwardStorage {
  SharedTile<Config::kRows, Config::kHeadQk> q;
  SharedTile<Config::kColumns, Config::kHeadQk> k;
  SharedTile<Config::kColumns, Config::kHeadV> v;
};

template <typename Config, typename Tile>
TE_DEVICE void copy_queries(Tile& tile, const Params& params, const Work& work) {
  using Element = typename Config::Element;
  const Tensor& q = params.inputs.q;
  if constexpr (Config::kPass == Pass::kDecode) {
    gather_rows<Config::kThreads>(tile, params.problem.head_qk, q.data, [&](int row) {
      const LaneRows rows = lane_rows<Config>(params, work, row, work.head);
      const bool exists = work.rows.is_real<true>(rows.index[0]);
      return exists ? work.rows.row_of<Element>(q, rows.index[0], rows.head[0]) : nullptr;
    });
  } else {
    copy_operand<Config>(tile, q, work.rows, work.head, work.row);
  }
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    forward_kernel(const __grid_constant__ Params params) {
  using Element = typename Config::Element;
  constexpr int kStrips = Config::kStrips, kColumns = Config::kColumns;
  auto& shared = shared_storage<ForwardStorage<Config>>();
  const Work work = work_of_block<Config>(params);
  if (!work.exists()) return;

  const Inputs& inputs = params.inputs;
  const auto copy_columns = [&](auto& tile, const Tensor& tensor, int column) {
    if (Config::kGeneral && inputs.page_table) {
      copy_from_pages<Config>(tile, tensor, inputs.page_table, work, column);
    } else {
      copy_operand<Config>(tile, tensor, work.columns, work.kv_head, column);
    }
  };
  LaneRows rows[kStrips];
  TE_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    rows[strip] = lane_rows<Config>(params, work, Config::strip_row(strip) + lane_row(), work.head);
  }

  TileWalk<Config> walk(params, work, work.head);
  if (!walk.done()) {
    copy_queries<Config>(shared.q, params, work);
    copy_columns(shared.k, inputs.k, walk.column());
  }

  Fragment<Config::kHeadV> out[kStrips] = {};
  OnlineSoftmax<Config> softmax[kStrips];
  while (!walk.done()) {
    const int column = walk.column();
    const bool needs_mask = walk.needs_mask();
    walk.advance();

    await_copies();
    copy_columns(shared.v, inputs.v, column);
    Fragment<kColumns> scores[kStrips] = {};
    multiply_by_transpose<Config>(scores, shared.q, shared.k);

    await_copies();
    if (!walk.done()) copy_columns(shared.k, inputs.k, walk.column());
    Operand<kColumns> probs[kStrips];
    TE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const ScoreTile tile{params, work, rows[strip], column, needs_mask};
      KeepSigns<Config, kColumns> kept;
      kept.draw(tile);
      softmax[strip].update(tile, GlobalBias<Config>{}, kept, scores[strip], probs[strip]);
      softmax[strip].rescale(out[strip]);
    }
    multiply<Element>(out, probs, shared.v);
  }

  TE_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    if (Config::kPass == Pass::kDecode && params.parts.out) {
      softmax[strip].store_part(params, work, rows[strip], out[strip]);
    } else {
      store_rows<Element>(softmax[strip].finish(params, work, rows[strip], out[strip]),
                          params.outputs.out, work.rows, rows[strip]);
    }
  }
}

}  // namespace te_attn::flash::sm80
