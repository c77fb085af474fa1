// Cuts a problem into works and orders them.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

// The schedule of an attention kernel. It is ready once prepare_schedule has run.
Schedule schedule_for(const Call& call, const Params& params, const Kernel& kernel);

// One work for each head and each kPreparedQueries queries, in memory order.
Schedule schedule_queries(const Call& call, const Params& params);

}  // namespace te_attn::flash
