#include "flash/sliced/choice.h"

#include "flash/cost_model.h"

namespace te_attn::flash::sliced {
namespace {

constexpr int kFewQueries = 16;
constexpr int kResidentThreads = 256;  // that a multiprocessor has registers for, at the least
constexpr int kStartColumns = 128;     // starting and finishing a block costs as much as these
constexpr int kMostWaves = 4;          // more splits than fill these gain nothing

// Their tiles are as tall as this family's up to kWidestTallHead, and they start more slowly.
bool halves_pay_on_hopper(const Target& target, const Problem& problem, int head) {
  constexpr int kWidestTallHead = 384, kTallRows = 128, kLongestBriefKeys = 1024;
  const int64_t rows = int64_t{problem.q.rows} * (problem.q.packed ? 1 : problem.batch);
  return head > kWidestTallHead && problem.kv.max_length > kLongestBriefKeys &&
         rows * problem.heads >= int64_t{kTallRows} * target.multiprocessors;
}

}  // namespace

bool has_values_in_keys(const Target& target, const Inputs& inputs) {
  const Tensor &k = inputs.k, &v = inputs.v;
  return target.compares_addresses && v.data == k.data && v.size[3] <= k.size[3] &&
         v.stride[0] == k.stride[0] && v.stride[1] == k.stride[1] && v.stride[2] == k.stride[2];
}

// The other families have a wide forward too, which reads the keys once for each half of v. Its
// taller tiles make up for that, unless there are few queries or the values come with the keys.
bool serves(const Target& target, const Problem& problem, const Inputs& inputs, Pass pass) {
  if (problem.dtype == DType::kFloat32) return true;
  if (problem.encoding != Encoding::kWide) return false;
  const int head = larger(inputs.q.size[3], inputs.v.size[3]);
  if (head <= kWidestWholeHead) return false;
  if (!is_forward(pass)) return true;
  if (!target.run_time || problem.batch_invariant) return false;
  return problem.q.max_length <= kFewQueries || has_values_in_keys(target, inputs) ||
         (target.family == Family::kSm90 && !halves_pay_on_hopper(target, problem, head));
}

bool suits(const Kernel& kernel, const Target& target, const Params& params) {
  if (kernel.needs_hopper && target.family != Family::kSm90) return false;
  if (kernel.needs_values_in_keys && !has_values_in_keys(target, params.inputs)) return false;
  if (kernel.lengths != Lengths::kShort) return true;
  if (is_forward(kernel.pass) && params.problem.batch_invariant) return false;
  const Extent& rows = rows_are_keys(kernel.pass) ? params.problem.kv : params.problem.q;
  return int64_t{rows.max_length} * packed_heads(params, kernel) <= kernel.rows;
}

bool should_decode(const Target& target, const Params& params, const Kernel& forward) {
  return params.problem.q.max_length < forward.rows ||
         row_tiles(target, params, forward) < target.multiprocessors;
}

// Blocks run in waves, so this looks for the splits whose last wave ends first.
int key_splits(const Target& target, const Params& params, const Kernel& kernel) {
  const int resident = larger(
      smaller(target.shared_limit / kernel.shared_bytes, kResidentThreads / kernel.threads), 1);
  const int64_t at_once = resident * target.multiprocessors;
  const int64_t tiles = larger<int64_t>(row_tiles(target, params, kernel), 1);
  const int keys = keys_per_tile(params.problem, kernel);
  const auto time_with = [&](int splits) {
    return ceil_div(tiles * splits, at_once) * (ceil_div(keys, splits) + kStartColumns);
  };
  int best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int splits =
        clamped<int64_t>(waves * at_once / tiles, 1, larger(keys / kStartColumns, 1));
    if (time_with(splits) < 0.95 * time_with(best)) best = splits;
  }
  return best;
}

}  // namespace te_attn::flash::sliced
