// Gathers this folder's functions, as compiled with the including file's flags.
#pragma once

#include "flash/cpu/simd/elementwise.h"
#include "flash/cpu/simd/products.h"
#include "flash/cpu/simd/rows.h"

namespace te_attn::flash_cpu {
namespace {

// constexpr, so that loading the extension runs none of these instructions.
constexpr TileMath make_table() {
  TileMath math{};
  math.load = load;
  math.load_e4m3 = load_as<E4m3>;
  math.store = store;
  math.store_residual = store_residual;
  math.divide = divide;
  math.transpose = transpose;
  math.dot = dot;
  math.multiply = multiply;
  math.multiply_thin = multiply_thin;
  math.softcap = softcap;
  math.add = add;
  math.scale = scale;
  math.add_alibi = add_alibi;
  math.hide_outside = hide_outside;
  math.hide_where = hide_where;
  math.dropout_factors = dropout_factors;
  math.softmax_step = softmax_step;
  math.probabilities = probabilities;
  math.softmax_backward = softmax_backward;
  return math;
}

}  // namespace
}  // namespace te_attn::flash_cpu
