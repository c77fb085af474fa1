#include "flash/passes.h"

#include "flash/dispatch.h"
#include "flash/make_params.h"
#include "flash/schedule.h"
#include "flash/score_function.h"
#include "flash/sm90/tensor_maps.h"

namespace te_attn::flash {
namespace {

constexpr int kMostCopiedBiasBytes = 1 << 30;
constexpr int kLongestTile = 256;  // of queries, whose statistics may be read past a sequence's end

// Reading a bias element by element costs each pass about what copying it once does, and far more
// if its rows are not contiguous.
void align_bias_if_it_pays(const Call& call, Params& params) {
  const Problem& problem = params.problem;
  Tensor& bias = params.inputs.bias;
  const bool is_short = problem.kv.max_length <= kLongestShortSequence;
  const bool can_stage = call.target.family == Family::kSm90 || is_short;
  if (!can_stage || !bias || bias.stride[3] == 0 || sm90::can_map_bias(params)) return;
  double elements = round_up<int64_t>(bias.size[3], 8);
  for (int axis = 0; axis < 3; ++axis) elements *= bias.stride[axis] ? bias.size[axis] : 1;
  const double queries = problem.q.rows * (problem.q.packed ? 1.0 : problem.batch);
  const double window = 1.0 + problem.window_left + problem.window_right;
  const double scores = queries * problem.heads * smaller<double>(problem.kv.max_length, window);
  const double bytes = 2 * params.bias_words() * elements;
  if (bytes <= kMostCopiedBiasBytes && scores >= (bias.stride[3] == 1 ? 1.5 : 0.5) * elements) {
    bias = copy_bias_to_aligned_rows(call, bias, problem.bias_dtype);
  }
}

SplitScratch allocate_splits(const Call& call, const Problem& problem, int splits) {
  const int64_t rows = int64_t{problem.q.rows} * (problem.q.packed ? 1 : problem.batch);
  const int64_t parts = rows * problem.heads * splits;
  return {call.allocate<float>(parts * problem.head_v), call.allocate<float>(parts),
          call.allocate<float>(parts)};
}

// In the form that the pass over the keys reads.
QueryScratch allocate_statistics(const Call& call, const Problem& problem, const Kernel& key_pass) {
  constexpr int kCopiedBytes = 16;  // at a time
  const int query_bytes = key_pass.folds_statistics ? kCopiedBytes : sizeof(float);
  QueryScratch scratch{ScratchRows::of(problem.q, problem.batch, kCopiedBytes / query_bytes)};
  const auto allocate = [&] {
    return call.allocate<uint8_t>((scratch.rows.count * problem.heads + kLongestTile) *
                                  query_bytes);
  };
  if (key_pass.folds_statistics) {
    scratch.folded = allocate();
  } else {
    for (float** array : {&scratch.base, &scratch.shift, &scratch.delta}) {
      *array = reinterpret_cast<float*>(allocate());
    }
  }
  return scratch;
}

// Blocks add to sums that have one part, and otherwise each writes its own.
GradientSums allocate_sums(const Call& call, const Problem& problem, const Extent& extent,
                           const Tensor& gradient, int parts) {
  const ScratchRows rows = ScratchRows::of(extent, problem.batch, GradientSums::kStripRows);
  const int heads = gradient.size[2], width = gradient.size[3];
  return {call.allocate<float>(rows.count * heads * parts * width), rows, width, parts};
}

void allocate_key_sums(const Call& call, Params& params, int parts) {
  const Problem& problem = params.problem;
  params.dk_sums = allocate_sums(call, problem, problem.kv, params.gradients.dk, parts);
  params.dv_sums = allocate_sums(call, problem, problem.kv, params.gradients.dv, parts);
}

void prepare_sums_of_one_pass(const Call& call, Params& params) {
  const Problem& problem = params.problem;
  params.schedule = schedule_queries(call, params);
  prepare_schedule(call, params, {{params.gradients.dq}});
  const int64_t rows =
      ScratchRows::of(problem.q, problem.batch, GradientSums::kStripRows).count * problem.heads;
  if (is_precise(problem)) params.dq_remainders = call.allocate<float>(rows);

  params.dq_sums = allocate_sums(call, problem, problem.q, params.gradients.dq, 1);
  params.dq_progress = {call.allocate<int>(int64_t{problem.batch} * problem.kv_heads),
                        call.allocate<bool>(rows / GradientSums::kStripRows)};
  if (call.target.key_parts > 1) allocate_key_sums(call, params, 1);
  prepare_one_pass(call, params, params.dq_sums.values);
}

void run_kernel(const Call& call, Params& params, CatalogueEntry& kernel,
                const Leftovers& leftovers) {
  params.schedule = schedule_for(call, params, kernel);
  if (kernel.pass == Pass::kDecode && params.schedule.splits > params.schedule.cluster_size) {
    params.parts = allocate_splits(call, params.problem, params.schedule.splits);
  }
  prepare_schedule(call, params, leftovers);
  launch_kernel(call, params, kernel, params.schedule.max_works);
}

// Where dv does not fit the registers beside dk, it has a pass of its own.
void run_key_passes(const Call& call, Params& params, CatalogueEntry& kernel) {
  run_kernel(call, params, kernel, {{params.gradients.dk, params.gradients.dv}});
  if (!makes_dv(kernel.pass)) {
    CatalogueEntry& for_dv = require_kernel(call, params, Pass::kDv);
    if (for_dv.folds_statistics != kernel.folds_statistics) {
      throw std::logic_error("te_attn's passes for dk and dv read different statistics");
    }
    run_kernel(call, params, for_dv, {});
  }
  finish_sums(call, params);
}

CatalogueEntry& choose_key_pass(const Call& call, const Params& params) {
  for (const Pass pass : {Pass::kWholeBackward, Pass::kDqDkDv, Pass::kDqDk, Pass::kDkDv}) {
    if (sums_dq(pass) && !call.target.one_pass) continue;
    if (pass == Pass::kWholeBackward && call.target.key_parts > 1) continue;
    if (CatalogueEntry* kernel = find_kernel(call, params, pass)) return *kernel;
  }
  return require_kernel(call, params, Pass::kDk);
}

void run_matrix_passes(const Call& call, Params& params) {
  const Problem& problem = params.problem;
  const int key_parts = call.target.key_parts;
  CatalogueEntry& kernel = choose_key_pass(call, params);
  params.queries = allocate_statistics(call, problem, kernel);
  if (sums_dq(kernel.pass)) {
    prepare_sums_of_one_pass(call, params);
  } else if (kernel.pass != Pass::kWholeBackward) {
    run_kernel(call, params, require_kernel(call, params, Pass::kDq), {{params.gradients.dq}});
    if (key_parts > 1) allocate_key_sums(call, params, key_parts);
  }
  run_key_passes(call, params, kernel);
}

// The kernel finishes a matrix that it need not share among blocks. Any other gradient is summed
// from float32 parts.
void run_bias_pass(const Call& call, Params& params) {
  const Tensor whole = params.gradients.dbias;
  Tensor& parts = params.gradients.dbias;
  parts.size[0] = call.target.bias_batches, parts.size[1] = call.target.bias_heads;
  const bool is_finished = parts.size[0] == whole.size[0] && parts.size[1] == whole.size[1] &&
                           whole.size[2] > 1 && whole.size[3] > 1;
  if (!is_finished) parts.data = call.allocate<float>(make_contiguous(parts));

  CatalogueEntry& kernel = require_kernel(call, params, Pass::kDbias);
  const int* size = parts.size;
  launch_kernel(call, params, kernel,
                int64_t{size[0]} * size[1] * ceil_div(size[2], kernel.rows) *
                    ceil_div(size[3], kernel.columns));
  if (is_finished) return;

  const bool sums_heads = whole.size[1] == 1;
  const int64_t matrix = int64_t{size[2]} * size[3];
  const Tensor terms{parts.data,
                     {parts.stride[0], parts.stride[1], sums_heads ? parts.stride[0] : matrix, 1},
                     {whole.size[0] == 1 ? size[0] : 1, sums_heads ? size[1] : 1,
                      whole.size[0] * whole.size[1], static_cast<int>(matrix)}};
  sum_parts(call, terms, whole.data, params.problem.bias_dtype);
}

}  // namespace

void forward(const Call& call, const Problem& problem, const Tensors& tensors) {
  Params params = make_params(call, problem, tensors);
  const ScoreBinding score(call, tensors, params);
  CatalogueEntry* kernel = find_decoding_kernel(call, params);
  if (!kernel) {
    align_bias_if_it_pays(call, params);
    kernel = &require_kernel(call, params, Pass::kForward);
  }
  run_kernel(call, params, *kernel, {{params.outputs.out, params.outputs.out_residual}, true});
  if (params.parts.out) merge_splits(call, params);
}

void backward(const Call& call, const Problem& problem, const Tensors& tensors) {
  Params params = make_params(call, problem, tensors);
  const ScoreBinding score(call, tensors, params);
  align_bias_if_it_pays(call, params);
  Tensor& sink_shares = params.gradients.dsink;  // [entries, heads, queries], as lse is
  if (sink_shares) {
    sink_shares = tensors.outputs.lse;
    sink_shares.data = call.allocate_zeros<float>(make_contiguous(sink_shares));
  }
  run_matrix_passes(call, params);
  score.finish_gradients();
  if (params.gradients.dbias) run_bias_pass(call, params);
  if (sink_shares) {
    const auto& [data, stride, size] = sink_shares;
    const Tensor terms{data, {stride[0], stride[2], stride[1]}, {size[0], size[2], size[1], 1}};
    sum_parts(call, terms, tensors.gradients.dsink.data, DType::kFloat32);
  }
}

}  // namespace te_attn::flash
