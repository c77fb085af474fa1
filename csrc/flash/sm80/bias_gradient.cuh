// The bias pass on mma.sync, for a bias of any shape, strides and dtype.
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/tile/bias_gradient.cuh"

namespace te_attn::flash::sm80 {

template <typename Config>
using BiasSums = float[Config::kRows][Config::kColumns + 1];

template <typename Config>
struct BiasGradientStorage {
  static constexpr int kListed = 8;

  struct Stage {
    SharedTile<Config::kRows, Config::kHeadQk> q;
    SharedTile<Config::kRows, Config::kHeadV> dout;
    SharedTile<Config::kColumns, Config::kHeadQk> k;
    SharedTile<Config::kColumns, Config::kHeadV> v;
  };
  union {
    Stage stages[2];
    BiasSums<Config> sums;
  };
  SharedStatistics<Config> statistics[2];
  Work works[kListed];  // the contributors at hand, each cut down to one column tile
};

template <typename Config>
TE_DEVICE void copy_contributor(const Params& params, const Work& work, int stage) {
  auto& shared = shared_storage<BiasGradientStorage<Config>>();
  auto& tiles = shared.stages[stage];
  copy_operand<Config>(tiles.q, params.inputs.q, work.rows, work.head, work.row);
  copy_operand<Config>(tiles.k, params.inputs.k, work.columns, work.kv_head, work.visited.begin);
  copy_operand<Config>(tiles.dout, params.dout, work.rows, work.head, work.row);
  copy_operand<Config>(tiles.v, params.inputs.v, work.columns, work.kv_head, work.visited.begin);
  copy_statistics(shared.statistics[stage], params, work, work.head, work.row);
}

// Some columns of the block's tile of the bias, which is the same for every contributor.
template <int kTileColumns>
struct HeldBias {
  const Fragment<kTileColumns>& values;
  int first;

  template <int kColumns>
  TE_DEVICE void add_to(const ScoreTile& tile, Fragment<kColumns>& scores) const {
    scores.for_each([&](float& score, int half, int offset) {
      score = fmaf(score, tile.params.constants.product_weight, values.at(half, first + offset));
    });
  }
};

template <typename Config>
TE_DEVICE void add_contribution(Fragment<Config::kColumns>& sums,
                                const Fragment<Config::kColumns>& bias, const Params& params,
                                const Work& work, int stage) {
  constexpr int kWidth = smaller(Config::kColumns, 64);  // at a time, to spare the registers
  const auto& shared = shared_storage<BiasGradientStorage<Config>>();
  const auto& tiles = shared.stages[stage];
  const int row_in_tile = Config::strip_row(0) + lane_row();
  const LaneRows rows = lane_rows<Config>(params, work, row_in_tile, work.head);
  RowStatistics statistics;
  const auto& staged = shared.statistics[stage];
  statistics.load(staged.bases, staged.shifts, staged.deltas, row_in_tile);

  TE_UNROLL
  for (int first = 0; first < Config::kColumns; first += kWidth) {
    Fragment<kWidth> probs[1] = {}, grads[1] = {};
    multiply_by_transpose<Config>(probs, tiles.q, tiles.k, first);
    multiply_by_transpose<Config>(grads, tiles.dout, tiles.v, first);
    const int column = work.visited.begin + first;
    const ScoreTile tile = noting_large_scores(
        {params, work, rows, column, hides_some(params, work, column, kWidth)}, statistics);
    KeepBits<Config, kWidth> kept;
    kept.draw(tile);
    differentiate_scores<Config>(tile, statistics, HeldBias<Config::kColumns>{bias, first}, kept,
                                 probs[0], grads[0], [] {});
    add_real_rows(sums, first, tile, grads[0]);
  }
}

// Writes the tile, summed along any axis on which the gradient has size 1.
template <typename Config>
TE_DEVICE void store_by_element(Fragment<Config::kColumns>& sums, int strip_row,
                                BiasSums<Config>& shared, const Params& params,
                                const Contributors& from) {
  sums.for_each([&](float sum, int half, int offset) {
    shared[strip_row + lane_row() + 8 * half][lane_column() + offset] = sum;
  });
  __syncthreads();

  const Tensor& dbias = params.gradients.dbias;
  const int summed_rows = dbias.size[2] == 1 ? Config::kRows : 1;
  const int summed_columns = dbias.size[3] == 1 ? Config::kColumns : 1;
  for (int i = threadIdx.x; i < Config::kRows * Config::kColumns; i += Config::kThreads) {
    const int row = i / Config::kColumns, column = i % Config::kColumns;
    const int query = from.axis[2].begin * Config::kRows + row;
    const int key = from.axis[3].begin * Config::kColumns + column;
    if (query >= dbias.size[2] || key >= dbias.size[3]) continue;
    float total = 0;
    for (int down = 0; down < summed_rows; ++down) {
      for (int across = 0; across < summed_columns; ++across) {
        total += shared[row + down][column + across];
      }
    }
    total *= bias_gradient_scale(params);
    const int batch = from.own[0], head = from.own[1];
    if (writes_floats(params)) {
      *dbias.at<float>(batch, head, query, key) = total;
    } else {
      *dbias.at<typename Config::Element>(batch, head, query, key) = total;
    }
  }
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    bias_gradient_kernel(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  const Contributors from = contributors_of<Config>(params, blockIdx.x);
  auto& works = shared_storage<BiasGradientStorage<Config>>().works;
  constexpr int kListed = BiasGradientStorage<Config>::kListed;

  Work origin;
  origin.batch = from.axis[0].begin, origin.head = from.axis[1].begin;
  const int row = from.axis[2].begin * Config::kRows + Config::strip_row(0) + lane_row();
  const ScoreTile own{params,
                      origin,
                      {{row, row + 8}, {origin.head, origin.head}},
                      from.axis[3].begin * Config::kColumns};
  Fragment<Config::kColumns> sums = {}, bias = {};
  bool has_bias = false;

  for (int first = 0; first < from.count(); first += kListed) {
    const int listed = smaller(kListed, from.count() - first);
    if (threadIdx.x < listed) {
      describe_contributor<Config>(params, from, first + threadIdx.x, works[threadIdx.x]);
    }
    __syncthreads();
    uint32_t pending =
        __ballot_sync(kAllLanes, lane_index() < listed && !works[lane_index()].visited.empty());
    if (pending) {
      copy_contributor<Config>(params, works[__ffs(pending) - 1], 0);
      if (!has_bias) GlobalBias<Config>{}.add_to(own, bias);
      has_bias = true;
    }
    for (int stage = 0; pending; stage ^= 1) {
      const Work& work = works[__ffs(pending) - 1];
      pending &= pending - 1;
      await_copies();
      if (pending) copy_contributor<Config>(params, works[__ffs(pending) - 1], stage ^ 1);
      add_contribution<Config>(sums, bias, params, work, stage);
    }
    __syncthreads();
  }

  if (has_whole_chunks(params)) {
    store_in_chunks<Config>(sums, params, from.own, Config::strip_row(0) + lane_row());
  } else {
    store_by_element<Config>(sums, Config::strip_row(0),
                             shared_storage<BiasGradientStorage<Config>>().sums, params, from);
  }
}

}  // namespace te_attn::flash::sm80
