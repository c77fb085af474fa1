// The forward on mma.sync. Q is loaded once; V streams in during Q K^T, and the next K during P V.
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/sm80/staged_bias.cuh"
#include "flash/tile/softmax.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm80 {

template <typename Config>
struct ForwardStorage {
  SharedTile<Config::kRows, Config::kHeadQk> q;
  SharedTile<Config::kColumns, Config::kHeadQk> k;
  SharedTile<Config::kColumns, Config::kHeadV> v;
  [[no_unique_address]] BiasTile<Config> bias;
};

template <typename Config, typename Tile>
TE_DEVICE void copy_queries(Tile& tile, const Params& params, const Work& work) {
  if constexpr (Config::kPass == Pass::kDecode) {
    gather_packed_queries<Config, Config::kThreads>(tile, params, work, 0);
  } else {
    copy_operand<Config>(tile, params.inputs.q, work.rows, work.head, work.row);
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
      copy_from_pages<Config>(tile, tensor, params, work, column);
    } else {
      copy_operand<Config>(tile, tensor, work.columns, work.kv_head, column);
    }
  };
  LaneRows rows[kStrips];
  TE_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    rows[strip] = lane_rows<Config>(params, work, Config::strip_row(strip) + lane_row(), work.head);
  }

  const auto copy_values_and_bias = [&](int column) {
    copy_columns(shared.v, inputs.v, column);
    shared.bias.copy(params, work, work.head, column);
  };

  TileWalk<Config> walk(params, work, work.head);
  if (!walk.done()) {
    copy_queries<Config>(shared.q, params, work);
    copy_columns(shared.k, inputs.k, walk.column());
    copy_values_and_bias(walk.column());  // so that a short sequence waits for memory only once
  }

  Fragment<Config::kHeadV> out[kStrips] = {};
  OnlineSoftmax<Config> softmax[kStrips];
  for (bool is_first = true; !walk.done(); is_first = false) {
    const int column = walk.column();
    const bool needs_mask = walk.needs_mask();
    walk.advance();

    await_copies();
    if (!is_first) copy_values_and_bias(column);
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
      softmax[strip].update(tile, shared.bias, kept, scores[strip], probs[strip], [] {});
      softmax[strip].rescale(out[strip]);
    }
    multiply<Element>(out, probs, shared.v);
  }

  TE_UNROLL
  for (int strip = 0; strip < kStrips; ++strip) {
    softmax[strip].store(params, work, rows[strip], out[strip]);
  }
}

}  // namespace te_attn::flash::sm80
