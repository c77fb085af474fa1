// The two tensors of one side in the backward: (Q, dO) or (K, V).
#pragma once

#include "flash/params.h"
#include "flash/pass.h"

namespace te_attn::flash {

template <bool kFirst, typename First, typename Second>
TE_HOST_DEVICE auto& pick(First& first, Second& second) {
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

// What a pass writes for the rows that it holds. Only a pass that makes dv has a second.
TE_HOST_DEVICE OperandPair result_pair(const Params& params, Pass pass) {
  const Gradients& gradients = params.gradients;
  if (is_forward(pass)) return {params.outputs.out, gradients.dv};
  return {rows_are_keys(pass) ? gradients.dk : gradients.dq, gradients.dv};
}

}  // namespace te_attn::flash
