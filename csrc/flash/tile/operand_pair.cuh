// The two tensors of one side in the backward: (Q, dO) or (K, V).
#pragma once

#include "flash/params.h"

namespace te_attn::flash {

template <bool kFirst, typename First, typename Second>
TE_HOST_DEVICE const auto& pick(const First& first, const Second& second) {
  if constexpr (kFirst) {
    return first;
  } else {
    return second;
  }
}

struct OperandPair {
  const Tensor& first;
  const Tensor& second;
};

template <bool kKeys>
TE_HOST_DEVICE OperandPair operand_pair(const Params& params) {
  if (kKeys) return {params.inputs.k, params.inputs.v};
  return {params.inputs.q, params.dout};
}

}  // namespace te_attn::flash
