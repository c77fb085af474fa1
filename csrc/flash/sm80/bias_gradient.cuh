// The bias gradient, for both families. A block owns one tile of the gradient and recomputes the
// scores of everything that is broadcast to it, so the sum needs no atomics and no expanded buffer.
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/tile/score_gradient.cuh"

namespace te_attn::flash::sm80 {

template <typename Config>
union BiasGradientStorage {
  struct {
    SharedTile<Config::kRows, Config::kHeadQk> q;
    SharedTile<Config::kRows, Config::kHeadV> dout;
    SharedTile<Config::kColumns, Config::kHeadQk> k;
    SharedTile<Config::kColumns, Config::kHeadV> v;
  } operands;
  float sums[Config::kRows][Config::kColumns + 1];
};

// On each axis, the batches, heads, row tiles or column tiles that add to this block's tile.
struct Contributors {
  Range axis[4];
};

template <typename Config>
TE_DEVICE Contributors contributors_of_block(const Params& params) {
  const Problem& problem = params.problem;
  const int full[4] = {problem.batch, problem.heads, problem.q.rows, problem.kv.rows};
  const int step[4] = {1, 1, Config::kRows, Config::kColumns};
  Contributors contributors;
  unsigned index = blockIdx.x;
  TE_UNROLL
  for (int axis = 3; axis >= 0; --axis) {
    const int size = params.gradients.dbias.size[axis], count = ceil_div(size, step[axis]);
    const int own = index % count;
    index /= count;
    contributors.axis[axis] = {own, size == 1 ? ceil_div(full[axis], step[axis]) : own + 1};
  }
  return contributors;
}

template <typename Config>
TE_DEVICE void add_score_gradient(Fragment<Config::kColumns>& sums, const Params& params,
                                  const Work& work, int column) {
  auto& shared = shared_storage<BiasGradientStorage<Config>>().operands;
  const auto copy = [&](auto& tile, const Tensor& tensor, const Side& side, int head, int row) {
    RowSource<Config>(tensor, side, head, tensor.size[3]).copy_to(tile, row);
  };
  copy(shared.q, params.inputs.q, work.rows, work.head, work.row);
  copy(shared.k, params.inputs.k, work.columns, work.kv_head, column);
  copy(shared.dout, params.dout, work.rows, work.head, work.row);
  copy(shared.v, params.inputs.v, work.columns, work.kv_head, column);
  const LaneRows rows =
      lane_rows<Config>(params, work, Config::strip_row(0) + lane_row(), work.head);
  RowStatistics statistics;
  statistics.load(params, work, rows);
  await_copies();

  Fragment<Config::kColumns> probs[1] = {}, grads[1] = {};
  multiply_by_transpose<Config>(probs, shared.q, shared.k);
  multiply_by_transpose<Config>(grads, shared.dout, shared.v);
  __syncthreads();

  const bool needs_mask = params.mask || column < work.unmasked.begin ||
                          column + Config::kColumns > work.unmasked.end;
  differentiate_scores<Config>({params, work, rows, column, needs_mask}, statistics,
                               GlobalBias<Config>{}, probs[0], grads[0], [] {});
  // The bias of a row that is not real may hold anything.
  const bool real[2] = {work.rows.is_real<true>(rows.index[0]),
                        work.rows.is_real<true>(rows.index[1])};
  sums.for_each([&](float& sum, int half, int offset) {
    if (real[half]) sum += grads[0].at(half, offset);
  });
}

// Writes the tile, summed along any axis on which the gradient has size 1.
template <typename Config>
TE_DEVICE void store_bias_gradient(Fragment<Config::kColumns>& sums, const Params& params,
                                   const Contributors& from) {
  auto& shared = shared_storage<BiasGradientStorage<Config>>().sums;
  sums.for_each([&](float sum, int half, int offset) {
    shared[Config::strip_row(0) + lane_row() + 8 * half][lane_column() + offset] = sum;
  });
  __syncthreads();

  const Tensor& dbias = params.gradients.dbias;
  const int summed_rows = dbias.size[2] == 1 ? Config::kRows : 1;
  const int summed_columns = dbias.size[3] == 1 ? Config::kColumns : 1;
  const bool partial = dbias.size[2] == 1 || dbias.size[3] == 1;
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
    total *= params.constants.bias_scale * params.constants.keep_scale;
    const int batch = from.axis[0].begin, head = from.axis[1].begin;
    if (partial || params.problem.bias_dtype == DType::kFloat32) {
      *dbias.at<float>(batch, head, query, key) = total;
    } else {
      *dbias.at<typename Config::Element>(batch, head, query, key) = total;
    }
  }
}

// A gradient with a single row or column is float32; any other has the bias's dtype.
template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    bias_gradient_kernel(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  const Contributors from = contributors_of_block<Config>(params);
  Fragment<Config::kColumns> sums = {};
  for (int batch = from.axis[0].begin; batch < from.axis[0].end; ++batch) {
    for (int head = from.axis[1].begin; head < from.axis[1].end; ++head) {
      for (int tile = from.axis[2].begin; tile < from.axis[2].end; ++tile) {
        Work work;
        describe_work<Config>(params, {batch, head, tile}, work);
        if (work.row >= work.rows.real.end) break;
        const Range columns = work.visited.within(
            {from.axis[3].begin * Config::kColumns, from.axis[3].end * Config::kColumns});
        for (int column = columns.begin; column < columns.end; column += Config::kColumns) {
          add_score_gradient<Config>(sums, params, work, column);
        }
      }
    }
  }
  store_bias_gradient<Config>(sums, params, from);
}

}  // namespace te_attn::flash::sm80
