// What both families' bias passes share. A block owns one tile of the gradient and recomputes the
// scores of everything that is broadcast to it, so the sum needs no atomics and no expanded buffer.
#pragma once

#include "flash/tile/score_gradient.cuh"

namespace te_attn::flash {

// On each axis, the batches, heads, row tiles or column tiles that add to one tile.
struct Contributors {
  Range axis[4];
  int own[4];  // the tile's place in the gradient

  TE_DEVICE int count() const {
    int count = 1;
    for (const Range& range : axis) count *= range.end - range.begin;
    return count;
  }
};

template <typename Config>
TE_DEVICE Contributors contributors_of(const Params& params, unsigned index) {
  const Problem& problem = params.problem;
  const int full[4] = {problem.batch, problem.heads, problem.q.rows, problem.kv.rows};
  const int step[4] = {1, 1, Config::kRows, Config::kColumns};
  Contributors contributors;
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

// Whether some score of these columns is hidden from a contributor's rows.
TE_DEVICE bool hides_some(const Params& params, const Work& work, int column, int count) {
  return params.mask || column < work.reach[0].all.begin || column + count > work.reach[0].all.end;
}

// Adds score gradients to the columns of `sums` from `first` on.
template <int kColumns, int kWidth>
TE_DEVICE void add_real_rows(Fragment<kColumns>& sums, int first, const ScoreTile& tile,
                             Fragment<kWidth>& grads) {
  // The bias of a row that is not real may hold anything.
  const bool real[2] = {tile.work.rows.is_real<true>(tile.rows.index[0]),
                        tile.work.rows.is_real<true>(tile.rows.index[1])};
  grads.for_each([&](float grad, int half, int offset) {
    if (real[half]) sums.at(half, first + offset) += grad;
  });
}

TE_DEVICE float bias_gradient_scale(const Params& params) {
  return params.constants.bias_scale * params.constants.keep_scale;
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
                               const int (&own)[4], int row_in_tile) {
  using Element = typename Config::Element;
  const Tensor& dbias = params.gradients.dbias;
  const float scale = bias_gradient_scale(params);
  const auto result = to_result<Element>(sums, {scale, scale});
  const int key = own[3] * Config::kColumns;
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int query = own[2] * Config::kRows + row_in_tile + 8 * half;
    store_row(result, half, dbias.at<Element>(own[0], own[1], query, key),
              query < dbias.size[2] ? dbias.size[3] - key : 0);
  }
}

}  // namespace te_attn::flash
