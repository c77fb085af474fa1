// The bias gradient, for both families. A block owns one tile of the gradient and recomputes the
// scores of everything that is broadcast to it, so the sum needs no atomics and no expanded buffer.
#pragma once

#include "flash/sm80/config.cuh"
#include "flash/sm80/copy.cuh"
#include "flash/sm80/mma.cuh"
#include "flash/tile/score_gradient.cuh"

namespace te_attn::flash::sm80 {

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
    float sums[Config::kRows][Config::kColumns + 1];
  };
  SharedStatistics<Config> statistics[2];
  Work works[kListed];  // the contributors at hand, each cut down to one column tile
};

// On each axis, the batches, heads, row tiles or column tiles that add to this block's tile.
struct Contributors {
  Range axis[4];
  int own[4];  // the block's place in the gradient

  TE_DEVICE int count() const {
    int count = 1;
    for (const Range& range : axis) count *= range.end - range.begin;
    return count;
  }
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
    contributors.own[axis] = own;
    // Batches and heads are shared evenly among the gradient's parts.
    const auto bound = [&](int64_t part) { return static_cast<int>(part * full[axis] / count); };
    contributors.axis[axis] =
        axis < 2 ? Range{bound(own), bound(own + 1)}
                 : Range{own, size == 1 ? ceil_div(full[axis], step[axis]) : own + 1};
  }
  return contributors;
}

template <typename Config>
TE_DEVICE void describe_contributor(const Params& params, const Contributors& from, unsigned index,
                                    Work& work) {
  int at[4];
  TE_UNROLL
  for (int axis = 3; axis >= 0; --axis) {
    const unsigned count = from.axis[axis].end - from.axis[axis].begin;
    at[axis] = from.axis[axis].begin + index % count;
    index /= count;
  }
  describe_work<Config>(params, {at[0], at[1], at[2]}, work);
  work.visited = work.visited.within({at[3] * Config::kColumns, (at[3] + 1) * Config::kColumns});
}

template <typename Config>
TE_DEVICE void copy_contributor(const Params& params, const Work& work, int stage) {
  auto& shared = shared_storage<BiasGradientStorage<Config>>();
  auto& tiles = shared.stages[stage];
  copy_operand<Config>(tiles.q, params.inputs.q, work.rows, work.head, work.row);
  copy_operand<Config>(tiles.k, params.inputs.k, work.columns, work.kv_head, work.visited.begin);
  copy_operand<Config>(tiles.dout, params.dout, work.rows, work.head, work.row);
  copy_operand<Config>(tiles.v, params.inputs.v, work.columns, work.kv_head, work.visited.begin);
  copy_statistics(shared.statistics[stage], params,
                  scratch_index(params, work, work.head, work.row));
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
  statistics.load(shared.statistics[stage], row_in_tile);
  // The bias of a row that is not real may hold anything.
  const bool real[2] = {work.rows.is_real<true>(rows.index[0]),
                        work.rows.is_real<true>(rows.index[1])};

  TE_UNROLL
  for (int first = 0; first < Config::kColumns; first += kWidth) {
    Fragment<kWidth> probs[1] = {}, grads[1] = {};
    multiply_by_transpose<Config>(probs, tiles.q, tiles.k, first);
    multiply_by_transpose<Config>(grads, tiles.dout, tiles.v, first);
    const int column = work.visited.begin + first;
    const bool needs_mask =
        params.mask || column < work.reach[0].all.begin || column + kWidth > work.reach[0].all.end;
    const ScoreTile tile{params, work, rows, column, needs_mask};
    KeepBits<Config, kWidth> kept;
    kept.draw(tile);
    differentiate_scores<Config>(tile, statistics, HeldBias<Config::kColumns>{bias, first}, kept,
                                 probs[0], grads[0], [] {});
    grads[0].for_each([&](float grad, int half, int offset) {
      if (real[half]) sums.at(half, first + offset) += grad;
    });
  }
}

// A gradient that Python will sum further is float32, and any other has the bias's dtype.
TE_DEVICE bool writes_floats(const Params& params) {
  const int *size = params.gradients.dbias.size, *of_bias = params.inputs.bias.size;
  return params.problem.bias_dtype == DType::kFloat32 || size[0] != of_bias[0] ||
         size[1] != of_bias[1] || size[2] == 1 || size[3] == 1;
}

// Whether the gradient is a matrix whose rows can be written 16 bytes at a time.
TE_DEVICE bool has_whole_chunks(const Params& params) {
  const Tensor& dbias = params.gradients.dbias;
  const int64_t counts = dbias.stride[0] | dbias.stride[1] | dbias.stride[2] | dbias.size[3];
  return !writes_floats(params) && counts % 8 == 0 && dbias.stride[3] == 1 &&
         reinterpret_cast<uintptr_t>(dbias.data) % 16 == 0;
}

template <typename Config>
TE_DEVICE void store_in_chunks(const Fragment<Config::kColumns>& sums, const Params& params,
                               const ScoreTile& tile) {
  using Element = typename Config::Element;
  const Tensor& dbias = params.gradients.dbias;
  const float scale = params.constants.bias_scale * params.constants.keep_scale;
  const auto result = to_result<Element>(sums, {scale, scale});
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int query = tile.rows.index[half];
    store_row(result, half, dbias.at<Element>(tile.work.batch, tile.work.head, query, tile.column),
              query < dbias.size[2] ? dbias.size[3] - tile.column : 0);
  }
}

// Writes the tile, summed along any axis on which the gradient has size 1.
template <typename Config>
TE_DEVICE void store_by_element(Fragment<Config::kColumns>& sums, const Params& params,
                                const Contributors& from) {
  auto& shared = shared_storage<BiasGradientStorage<Config>>().sums;
  sums.for_each([&](float sum, int half, int offset) {
    shared[Config::strip_row(0) + lane_row() + 8 * half][lane_column() + offset] = sum;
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
    total *= params.constants.bias_scale * params.constants.keep_scale;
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
  const Contributors from = contributors_of_block<Config>(params);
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
    store_in_chunks<Config>(sums, params, own);
  } else {
    store_by_element<Config>(sums, params, from);
  }
}

}  // namespace te_attn::flash::sm80
