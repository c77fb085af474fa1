// The statistics of a query whose keys have all been seen.
#pragma once

#include "flash/tile/work.cuh"

namespace te_attn::flash {

// Adds the sink to a finished row, writes the row's statistics if asked, and returns what its
// output is to be multiplied by: 0 if it saw nothing. `max` is in ScoreConstants::unit.
TE_DEVICE float finish_row(const Params& params, const Side& queries, int row, int head, float max,
                           float sum, float sink, bool writes) {
  // No product here is left for the compiler to fuse, so every kernel rounds alike.
  // What scaling the maximum rounds away can be worth many powers of two.
  const float scaled_max = __fmul_rn(max, params.constants.unit);
  float top = scaled_max, top_residual = sum == 0 ? 0 : fmaf(max, params.constants.unit, -top);
  float weight = 1, total = sum;
  if (params.inputs.sink) {
    const float lead = top - sink + top_residual;
    if (lead >= 0) {
      total = __fadd_rn(total, __expf(-lead));
    } else if (sink != -kInfinity) {
      weight = __expf(lead), total = fmaf(sum, weight, 1);
      top = sink, top_residual = 0;
    }
  }
  if (writes) {
    const Outputs& outputs = params.outputs;
    const float rest = fmaf(__log2f(total), kLn2, top_residual), lse = top + rest;
    if (outputs.lse) *queries.statistic_of(outputs.lse, row, head) = lse;
    if (outputs.row_max) {
      *queries.statistic_of(outputs.row_max, row, head) = isnan(sum) ? sum : scaled_max;
    }
    if (outputs.lse_residual) {
      *queries.statistic_of(outputs.lse_residual, row, head) = total == 0 ? 0 : top - lse + rest;
    }
  }
  return sum == 0 ? 0 : __fdividef(weight * params.constants.keep_scale, total);
}

// The statistics of a row that is not real.
TE_DEVICE void clear_statistics(const Params& params, const Side& queries, int row, int head) {
  const Outputs& outputs = params.outputs;
  if (outputs.lse) *queries.statistic_of(outputs.lse, row, head) = -kInfinity;
  if (outputs.row_max) *queries.statistic_of(outputs.row_max, row, head) = -kInfinity;
  if (outputs.lse_residual) *queries.statistic_of(outputs.lse_residual, row, head) = 0;
}

// Where a row's splits begin in the SplitScratch.
TE_DEVICE int64_t first_part(const Params& params, const Side& queries, int row, int head) {
  const int64_t storage_row = int64_t{queries.entry} * params.problem.q.rows + queries.start + row;
  return (storage_row * params.problem.heads + head) * params.schedule.splits;
}

}  // namespace te_attn::flash
