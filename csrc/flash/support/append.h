// Writes new keys and values into a cache. te_attn/_torch/inference/append.py defines each field.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

struct Append {
  Tensor k_cache, v_cache, table, k_descale, v_descale;
  Tensor k, v, starts, cu_seqlens;
  Tensor q, cos, sin, rotated_q;
  Tensor totals;
  bool is_packed = false, interleaved = false, q_advances = false;
  bool has_float_angles = false, stores_e4m3 = false;
};

void append_to_cache(const Call& call, const Append& append, DType dtype);

}  // namespace te_attn::flash
