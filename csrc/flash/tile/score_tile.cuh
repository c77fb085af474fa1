// Where a warp's fragments lie in the problem.
#pragma once

#include "flash/tile/config.cuh"
#include "flash/tile/work.cuh"

namespace te_attn::flash {

struct ScoreTile {
  const Params& params;
  const Work& work;
  LaneRows rows;
  int column;  // the first
  bool needs_mask;
  bool has_large_scores = false;  // in a backward; see statistics.cuh
};

// Writes a warp's rows of an output or a gradient, those before `end`, from `column` on.
template <typename Element, typename Result>
TE_DEVICE void store_rows(const Result& result, const Tensor& tensor, const Side& side,
                          const LaneRows& rows, int end, int column = 0) {
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    store_row(result, half,
              side.row_of<Element>(tensor, rows.index[half], rows.head[half]) + column,
              rows.index[half] < end ? tensor.size[3] - column : 0);
  }
}

}  // namespace te_attn::flash
