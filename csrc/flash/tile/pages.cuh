// Finds keys and values in a paged cache.
#pragma once

#include "flash/tile/work.cuh"

namespace te_attn::flash {

// The work's columns as if the page that holds `row` were all of the cache. Page numbers are
// clamped to the cache.
TE_DEVICE Side page_holding(const Params& params, const Work& work, int row) {
  const Tensor &table = params.inputs.page_table, &cache = params.inputs.k;
  const int slot = params.page_size.quotient(row);
  Side page = work.columns;
  page.entry = *table.at<int>(work.batch, smaller(slot, table.size[1] - 1));
  page.entry = clamped(page.entry, 0, cache.size[0] - 1);
  page.start = -slot * params.page_size;
  return page;
}

}  // namespace te_attn::flash
