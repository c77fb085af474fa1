// Where a fragment of scores lies in the problem.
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
};

}  // namespace te_attn::flash
