// The sliced bias pass, for a bias of any shape, strides and dtype.
#pragma once

#include "flash/sliced/config.cuh"
#include "flash/sliced/products.cuh"
#include "flash/sm80/bias_gradient.cuh"

namespace te_attn::flash::sliced {

template <typename Config>
struct BiasGradientStorage {
  static constexpr int kListed = Config::kHeadQk > 512 ? 4 : 8;  // to fit 99 KB

  struct Operands {
    Streamed<Config, Config::kSliceQk> k;
    Streamed<Config, Config::kSliceV> v;
    typename Held<Config, Config::kSliceQk>::Storage q;
    typename Held<Config, Config::kSliceV>::Storage dout;
  };
  union {
    Operands operands;
    sm80::BiasSums<Config> sums;
  };
  Exchange<Config> exchange;
  PlainStatistics<Config> statistics;
  Work works[kListed];  // the contributors at hand, each cut down to one column tile
};

template <typename Config>
TE_DEVICE void add_contribution(Fragment<Config::kColumns>& sums, const Params& params,
                                const Work& work) {
  auto& shared = shared_storage<BiasGradientStorage<Config>>();
  auto& [k, v, q_storage, dout_storage] = shared.operands;
  Held<Config, Config::kSliceQk> q(q_storage);
  Held<Config, Config::kSliceV> dout(dout_storage);
  const int column = work.visited.begin;
  start_copying_rows<Config>(k, params.inputs.k, work.columns, work.kv_head, column);
  start_copying_rows<Config>(v, params.inputs.v, work.columns, work.kv_head, column);
  sm80::copy_statistics(shared.statistics, params, work, work.head, work.row);
  start_copying_rows<Config>(q, params.inputs.q, work.rows, work.head, work.row);
  start_copying_rows<Config>(dout, params.dout, work.rows, work.head, work.row);
  await_tiles<Config>(k, v, q, dout);

  const int row_in_tile = Config::strip_row() + lane_row();
  RowStatistics statistics;
  const auto& staged = shared.statistics;
  statistics.load(staged.bases, staged.shifts, staged.deltas, row_in_tile);
  auto probs = share_of_scores<Config>(q, k);
  auto grads = share_of_scores<Config>(dout, v, [&] { shared.exchange.add_up(probs); });
  __syncthreads();
  shared.exchange.add_up(grads);
  __syncthreads();

  const ScoreTile tile =
      noting_large_scores({params, work, lane_rows<Config>(params, work, row_in_tile, work.head),
                           column, hides_some(params, work, column, Config::kColumns)},
                          statistics);
  KeepBits<Config, Config::kColumns> kept;
  kept.draw(tile);
  differentiate_scores<Config>(tile, statistics, GlobalBias<Config>{}, kept, probs, grads, [] {});
  add_real_rows(sums, 0, tile, grads);
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    bias_gradient_kernel(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  auto& shared = shared_storage<BiasGradientStorage<Config>>();
  const Contributors from = contributors_of<Config>(params, blockIdx.x);
  Fragment<Config::kColumns> sums = {};
  for (int first = 0; first < from.count(); first += shared.kListed) {
    const int listed = smaller(+shared.kListed, from.count() - first);
    if (threadIdx.x < listed) {
      describe_contributor<Config>(params, from, first + threadIdx.x, shared.works[threadIdx.x]);
    }
    __syncthreads();
    for (int index = 0; index < listed; ++index) {
      const Work& work = shared.works[index];
      if (!work.visited.empty()) add_contribution<Config>(sums, params, work);
    }
    __syncthreads();
  }
  sm80::store_by_element<Config>(sums, Config::strip_row(), shared.sums, params, from);
}

}  // namespace te_attn::flash::sliced
