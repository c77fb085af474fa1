// The order of works under a block mask: the tiles that see the most blocks come first.
#pragma once

#include "flash/params.h"

namespace te_attn::flash {

struct RankedTile {
  int batch, head, tile;
};

// Heads still run in sections that fit the cache. But an outlier, such as the first keys beside a
// window, may take as long as the whole kernel, so every head's outliers come before all else.
TE_DEVICE RankedTile ranked_tile(const Params& params, unsigned index) {
  const Schedule& schedule = params.schedule;
  const unsigned all_heads = schedule.heads * params.problem.batch, outliers = schedule.order[0];
  unsigned first_head = 0, heads = all_heads, first_rank = 0;
  if (index >= outliers * all_heads) {
    const unsigned tiles = schedule.tiles - outliers;
    index -= outliers * all_heads;
    first_head = schedule.section_heads.quotient(index / tiles) * schedule.section_heads;
    heads = smaller<unsigned>(schedule.section_heads, all_heads - first_head);
    index -= first_head * tiles;
    first_rank = outliers;
  }
  const unsigned head_of_batch = first_head + index % heads, rank = first_rank + index / heads;
  const int batch = schedule.heads.quotient(head_of_batch);
  const int head = schedule.heads.remainder(head_of_batch);
  const int query_head =
      schedule.transposed ? schedule.splits.quotient(head) * schedule.heads_per_work : head;
  const int64_t matrix = params.mask.matrix_of(batch, query_head);
  return {batch, head, schedule.order[matrix * params.inputs.mask_order.stride[0] + 1 + rank]};
}

}  // namespace te_attn::flash
