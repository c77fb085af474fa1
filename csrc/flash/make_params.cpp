#include "flash/make_params.h"

#include <cfloat>
#include <cmath>

#include "common/dropout.h"
#include "flash/support/support.h"

namespace te_attn::flash {
namespace {

// In powers of two. With less slack, more rows' largest probability is exactly 1. But Hopper's
// kernels skip the maxima only as long as none would move.
constexpr float kUsualSlack = 8;
// Under this, scale / softcap nears the subnormals, and the tanh would change no product below
// 1e27.
constexpr double kSmallestCapInput = 1e-31;
// In a smaller unit than this, ALiBi's penalties could overflow.
constexpr double kSmallestUnit = 1e-20;

ScoreConstants constants_for(const Target& target, const Problem& problem, const Tensors& tensors) {
  ScoreConstants constants;
  const double cap_input = problem.softcap != 0 ? problem.scale / problem.softcap : 0;
  const bool caps = std::abs(cap_input) >= kSmallestCapInput;
  constants.cap_input = caps ? clamped<double>(cap_input, -FLT_MAX, FLT_MAX) : 0;
  // A score function is given finished scores, and returns them.
  const double product_unit = target.score_function ? 1 : caps ? problem.softcap : problem.scale;
  if (tensors.inputs.bias) {
    // A bias's scale is 1, or else the softmax's: so with a scale of 0 the weight does not matter.
    constants.product_weight = problem.bias_scale != 0 ? product_unit / problem.bias_scale : 1;
    constants.factor = problem.bias_scale;
    constants.unit = 1;
  } else {
    const bool scales_late = product_unit >= kSmallestUnit;
    constants.product_weight = 1;
    constants.factor = scales_late ? 1 : product_unit;
    constants.unit = scales_late ? product_unit : 1;
  }
  constants.log2_unit = constants.unit * kLog2E;
  constants.inverse_unit = 1 / constants.unit;
  constants.bias_scale = problem.bias_scale;
  const bool may_skip = target.is_hopper && problem.dtype != DType::kFloat32;
  const float slack = may_skip ? ScoreConstants::kMostSlack : kUsualSlack;
  const bool follows_max = tensors.outputs.row_max && !problem.batch_invariant;
  constants.max_slack = follows_max ? 0 : slack / constants.log2_unit;
  constants.keep_threshold = keep_threshold(problem.dropout);
  constants.keep_rate = 1 - problem.dropout;
  constants.keep_scale = 1 / constants.keep_rate;
  constants.gradient_scale = problem.scale * constants.keep_scale;
  return constants;
}

unsigned features_of(const Params& params) {
  const Inputs& inputs = params.inputs;
  const bool is_shard = inputs.q_rows.offsets || inputs.kv_rows.offsets;
  const bool has_factor = params.constants.factor != 1;
  const auto bit = [](Feature feature, bool present) { return present ? feature : 0u; };
  return bit(kSoftcap, params.constants.cap_input != 0) | bit(kBias, bool{inputs.bias}) |
         bit(kAlibi, bool{inputs.slopes}) | bit(kDropout, bool{inputs.seed}) |
         bit(kMasks,
             inputs.mask || inputs.mask_blocks || inputs.q_rows.padding || inputs.kv_rows.padding) |
         bit(kScaledBias, has_factor && inputs.bias) |
         bit(kRare, (has_factor && !inputs.bias) || (inputs.seed && is_shard) ||
                        (params.outputs.row_max && params.problem.batch_invariant));
}

PackedMask packed_mask_for(const Call& call, const Inputs& inputs) {
  if (inputs.packed_mask) return view_packed_mask(inputs.mask, inputs.packed_mask.data);
  const PackedMask packed =
      view_packed_mask(inputs.mask, call.allocate<uint8_t>(packed_mask_bytes(inputs.mask)));
  pack_mask(call, inputs.mask, packed);
  return packed;
}

}  // namespace

Params make_params(const Call& call, const Problem& problem, const Tensors& tensors) {
  const Inputs& inputs = tensors.inputs;
  Params params{problem, inputs, tensors.outputs, tensors.dout, tensors.dlse, tensors.gradients};
  params.problem.head_qk = round_up(problem.head_qk, 8);  // whole chunks
  params.problem.head_v = round_up(tensors.outputs.out.size[3], 8);
  if (problem.dropout == 0) params.inputs.seed = {};
  params.group = problem.heads / problem.kv_heads;
  if (params.inputs.page_table) params.page_size = params.inputs.k.size[1];
  params.constants = constants_for(call.target, problem, tensors);
  params.features = features_of(params);
  map_padding(call, params);
  if (inputs.mask) params.mask = packed_mask_for(call, inputs);
  if (inputs.mask_blocks) params.mask = PackedMask::of_block_mask(inputs);
  return params;
}

}  // namespace te_attn::flash
