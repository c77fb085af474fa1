#include "flash/attention.h"

#include "common/dropout.h"
#include "flash/dispatch.h"
#include "flash/schedule.h"
#include "flash/sm90/tensor_maps.h"

namespace te_attn::flash {
namespace {

constexpr int kMaxDecodeQueries = 16, kMaxDecodeRows = 64;
constexpr int kMostCopiedBiasBytes = 1 << 30;
// In powers of two. A probability then stays under 256, well within float16.
constexpr float kMaxSlack = 8;

ScoreConstants constants_for(const Problem& problem, const Inputs& inputs, const Outputs& outputs) {
  ScoreConstants constants;
  constants.cap_input = problem.softcap != 0 ? problem.scale / problem.softcap : 0;
  const double product_unit = constants.cap_input != 0 ? problem.softcap : problem.scale;
  if (inputs.bias) {
    // A bias's scale is 1, or else the softmax's: so with a scale of 0 the weight does not matter.
    constants.product_weight = problem.bias_scale != 0 ? product_unit / problem.bias_scale : 1;
    constants.factor = problem.bias_scale;
    constants.unit = 1;
  } else {
    constants.product_weight = 1;
    constants.factor = product_unit > 0 ? 1 : product_unit;
    constants.unit = product_unit > 0 ? product_unit : 1;
  }
  constants.log2_unit = constants.unit * kLog2E;
  constants.bias_scale = problem.bias_scale;
  constants.max_slack = outputs.row_max ? 0 : kMaxSlack / constants.log2_unit;
  constants.keep_threshold = keep_threshold(problem.dropout);
  constants.keep_rate = 1 - problem.dropout;
  constants.keep_scale = 1 / constants.keep_rate;
  constants.gradient_scale = problem.scale * constants.keep_scale;
  return constants;
}

unsigned features_of(const Params& params) {
  const Inputs& inputs = params.inputs;
  const bool is_shard = inputs.q_rows.offsets || inputs.kv_rows.offsets;
  const auto bit = [](Feature feature, bool present) { return present ? feature : 0u; };
  return bit(kSoftcap, params.constants.cap_input != 0) | bit(kBias, bool{inputs.bias}) |
         bit(kAlibi, bool{inputs.slopes}) | bit(kDropout, bool{inputs.seed}) |
         bit(kMasks, inputs.mask || inputs.q_rows.padding || inputs.kv_rows.padding) |
         bit(kOddities,
             inputs.page_table || params.constants.factor != 1 || (inputs.seed && is_shard));
}

PackedMask packed_mask_for(const Call& call, const Inputs& inputs) {
  if (inputs.packed_mask) return view_packed_mask(inputs.mask, inputs.packed_mask.data);
  const PackedMask packed =
      view_packed_mask(inputs.mask, call.allocate_bytes(packed_mask_bytes(inputs.mask)));
  pack_mask(call, inputs.mask, packed);
  return packed;
}

// Dropout and tile skipping both need a row tile to be of one head.
bool decodes(const Params& params) {
  const int queries = params.problem.q.max_length;
  return queries <= kMaxDecodeQueries && queries * params.group <= kMaxDecodeRows &&
         !params.inputs.seed && !params.mask;
}

// Reading a bias element by element costs each pass about what copying it once does, and far more
// if its rows are not contiguous.
bool should_copy_bias(const Call& call, const Params& params) {
  const Problem& problem = params.problem;
  const Tensor& bias = params.inputs.bias;
  if (call.target.family != Family::kSm90 || !bias || bias.stride[3] == 0 || decodes(params) ||
      sm90::can_map_bias(params)) {
    return false;
  }
  double elements = round_up<int64_t>(bias.size[3], 8);
  for (int axis = 0; axis < 3; ++axis) elements *= bias.stride[axis] ? bias.size[axis] : 1;
  const double queries = problem.q.rows * (problem.q.packed ? 1.0 : problem.batch);
  const double window = 1.0 + problem.window_left + problem.window_right;
  const double scores = queries * problem.heads * smaller<double>(problem.kv.max_length, window);
  const double bytes = 2 * params.bias_words() * elements;
  return bytes <= kMostCopiedBiasBytes && scores >= (bias.stride[3] == 1 ? 1.5 : 0.5) * elements;
}

Params prepare_params(const Call& call, const Problem& problem, const Inputs& inputs,
                      const Outputs& outputs) {
  Params params;
  params.problem = problem;
  params.problem.head_qk = inputs.q.size[3];  // padded to whole chunks
  params.problem.head_v = inputs.v.size[3];
  params.inputs = inputs;
  params.outputs = outputs;
  if (problem.dropout == 0) params.inputs.seed = {};
  params.group = problem.heads / problem.kv_heads;
  params.constants = constants_for(problem, inputs, outputs);
  params.features = features_of(params);
  const bool *q_padding = inputs.q_rows.padding, *kv_padding = inputs.kv_rows.padding;
  if (q_padding) params.q_padding = map_padding(call, q_padding, problem.batch, problem.q.rows);
  if (kv_padding == q_padding && problem.kv.rows == problem.q.rows) {
    params.kv_padding = params.q_padding;
  } else if (kv_padding) {
    params.kv_padding = map_padding(call, kv_padding, problem.batch, problem.kv.rows);
  }
  if (inputs.mask) params.mask = packed_mask_for(call, inputs);
  if (should_copy_bias(call, params)) {
    params.inputs.bias = copy_bias_to_aligned_rows(call, inputs.bias, problem.bias_dtype);
  }
  return params;
}

SplitScratch allocate_parts(const Call& call, const Problem& problem, int splits) {
  const int64_t rows = int64_t{problem.q.rows} * (problem.q.packed ? 1 : problem.batch);
  const int64_t parts = rows * problem.heads * splits;
  float* out = call.allocate<float>(parts * (problem.head_v + 2));
  float* max = out + parts * problem.head_v;
  return {out, max, max + parts};
}

QueryScratch allocate_query_scratch(const Call& call, const Params& params, int dq_width) {
  QueryScratch scratch;
  scratch.rows = QueryScratch::rows_for(params.problem);
  scratch.dq_width = dq_width;
  const int64_t count = scratch.rows * params.problem.heads;
  scratch.shift = call.allocate<float>(count * (3 + dq_width));
  scratch.delta = scratch.shift + count;
  if (params.inputs.bias) scratch.base = scratch.shift + 2 * count;
  if (dq_width) scratch.dq_sums = scratch.shift + 3 * count;
  return scratch;
}

void run_pass(const Call& call, Params& params, CatalogueEntry& kernel,
              const Leftovers& leftovers) {
  params.schedule = schedule_for(call, params, kernel);
  if (params.schedule.splits > 1) {
    params.parts = allocate_parts(call, params.problem, params.schedule.splits);
  }
  prepare_schedule(call, params, leftovers);
  launch_kernel(call, params, kernel, params.schedule.max_works);
}

void run_key_passes(const Call& call, Params& params) {
  const Gradients& gradients = params.gradients;
  if (CatalogueEntry* both = find_kernel(call, params, Pass::kDkDv)) {
    run_pass(call, params, *both, {{gradients.dk, gradients.dv}});
  } else {
    run_pass(call, params, require_kernel(call, params, Pass::kDk), {{gradients.dk}});
    run_pass(call, params, require_kernel(call, params, Pass::kDv), {{gradients.dv}});
  }
}

CatalogueEntry* find_summing_kernel(const Call& call, const Params& params) {
  if (!call.target.one_pass) return nullptr;
  CatalogueEntry* kernel = find_kernel(call, params, Pass::kDqDkDv);
  return kernel ? kernel : find_kernel(call, params, Pass::kDqDk);
}

void run_summing_passes(const Call& call, Params& params, CatalogueEntry& kernel) {
  const Gradients& gradients = params.gradients;
  const Schedule query_tiles = params.schedule = schedule_queries(call, params);
  prepare_schedule(call, params, {{gradients.dq}});
  fill_query_scratch(call, params);
  run_pass(call, params, kernel, {{gradients.dk, gradients.dv}});
  if (!makes_dv(kernel.pass)) run_pass(call, params, require_kernel(call, params, Pass::kDv), {});
  params.schedule = query_tiles;
  finish_dq(call, params);
}

void run_bias_pass(const Call& call, Params& params) {
  CatalogueEntry& kernel = require_kernel(call, params, Pass::kDbias);
  const int* size = params.gradients.dbias.size;
  launch_kernel(call, params, kernel,
                int64_t{size[0]} * size[1] * ceil_div(size[2], kernel.rows) *
                    ceil_div(size[3], kernel.columns));
}

}  // namespace

void forward(const Call& call, const Problem& problem, const Inputs& inputs,
             const Outputs& outputs) {
  Params params = prepare_params(call, problem, inputs, outputs);
  const Pass pass = decodes(params) ? Pass::kDecode : Pass::kForward;
  run_pass(call, params, require_kernel(call, params, pass), {{outputs.out}, true});
  if (params.parts.out) merge_splits(call, params);
}

void backward(const Call& call, const Problem& problem, const Inputs& inputs,
              const Outputs& outputs, const Tensor& dout, const Tensor& dlse,
              const Gradients& gradients) {
  Params params = prepare_params(call, problem, inputs, outputs);
  params.dout = dout;
  params.dlse = dlse;
  params.gradients = gradients;
  CatalogueEntry* summing = find_summing_kernel(call, params);

  params.queries = allocate_query_scratch(call, params, summing ? summing->head_qk : 0);
  if (summing) {
    run_summing_passes(call, params, *summing);
  } else {
    run_pass(call, params, require_kernel(call, params, Pass::kDq), {{gradients.dq}});
    run_key_passes(call, params);
  }
  if (gradients.dbias) run_bias_pass(call, params);
}

}  // namespace te_attn::flash
