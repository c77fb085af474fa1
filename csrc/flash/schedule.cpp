#include "flash/schedule.h"

#include "flash/cost_model.h"
#include "flash/support/support.h"

namespace te_attn::flash {
namespace {

// Data that every multiprocessor reads is kept in both halves of the L2 cache.
constexpr int kCacheBytes = 16 << 20;
constexpr int kLargestCluster = 8;   // larger ones leave multiprocessors unused
constexpr int kMinSectionWaves = 2;  // or a section's long tiles would leave the device idle

bool is_ragged(const Rows& rows) { return rows.cu_seqlens || rows.padding; }

// Sets the number of works, and makes room for their list if lengths are on the device.
void count_works(const Call& call, const Params& params, bool lists, Schedule& schedule) {
  const Problem& problem = params.problem;
  const Extent& extent = schedule.transposed ? problem.kv : problem.q;
  const int64_t tiles =
      ceil_div<int64_t>(int64_t{extent.rows} * schedule.packed_heads, schedule.tile_rows);
  const int64_t all_tiles = extent.packed ? tiles + problem.batch - 1 : tiles * problem.batch;
  if (all_tiles * schedule.heads > INT32_MAX / 2) {
    throw std::length_error("te_attn: the problem has too many tiles");
  }
  schedule.max_works = all_tiles * schedule.heads;
  if (lists && is_ragged(schedule.transposed ? params.inputs.kv_rows : params.inputs.q_rows)) {
    schedule.list = call.allocate<ListedTile>(all_tiles + 1);
    schedule.listed = reinterpret_cast<int*>(schedule.list + all_tiles);
  } else {
    schedule.tiles = tiles;
  }
}

void assign_heads(const Call& call, const Params& params, const Kernel& kernel,
                  Schedule& schedule) {
  const Problem& problem = params.problem;
  if (kernel.pass == Pass::kDecode) {
    schedule.packed_heads = packed_heads(params, kernel);
    schedule.splits = key_splits(call.target, params, kernel);
    schedule.heads = problem.heads / schedule.packed_heads * schedule.splits;
    if (kernel.joins_parts && call.target.is_hopper && schedule.splits <= kLargestCluster) {
      schedule.sharing_heads = schedule.cluster_size = schedule.splits;
    }
  } else if (schedule.transposed) {
    schedule.heads = problem.kv_heads * call.target.key_parts;
    schedule.heads_per_work = ceil_div<int>(params.group, call.target.key_parts);
    schedule.splits = ceil_div<int>(call.target.key_parts, params.group);
  } else {
    schedule.heads = problem.heads;
    schedule.sharing_heads = params.group;
  }
}

void set_sections(const Problem& problem, int heads, Schedule& schedule) {
  const int all_heads = schedule.heads * problem.batch;
  schedule.section_heads = heads;
  schedule.section_works = heads * schedule.tiles;
  schedule.first_section_heads = larger(all_heads - 1, 0) % heads + 1;
  schedule.fastest_axis = schedule.batch_fastest ? problem.batch : int{schedule.heads};
}

// Even equal works are handed out by a counter, since another stream's kernel may hold some
// multiprocessors. But clearing it takes a launch, which brief kernels do not earn back as long as
// a fixed stride balances them.
bool needs_counter(const Target& target, const Params& params, const Kernel& kernel,
                   const Schedule& schedule, bool uneven) {
  if (kernel.family != Family::kSm90 || schedule.max_works <= most_blocks(target, kernel)) {
    return false;
  }
  const bool is_one_run = schedule.section_works >= schedule.max_works &&
                          !is_ragged(params.inputs.kv_rows) && !params.mask;
  const double brief_microseconds = !uneven || is_one_run ? 70 : 15;
  return schedule.list || estimated_time(target, params, kernel) > brief_microseconds;
}

// A block mask lists its tiles by weight, for each side and each height in whole blocks.
const int* mask_order_for(const Params& params, const Kernel& kernel, const Schedule& schedule) {
  const Tensor& order = params.inputs.mask_order;
  const int height = kernel.rows / PackedMask::kBlock;
  const int blocks = schedule.transposed ? params.mask.key_blocks : params.mask.query_blocks;
  const bool is_listed = order && kernel.rows % PackedMask::kBlock == 0 &&
                         height <= order.size[2] && ceil_div(blocks, height) == schedule.tiles;
  if (!is_listed || kernel.pass == Pass::kDecode) return nullptr;
  return order.at<int>(0, schedule.transposed, height - 1);
}

// Whether a head has just two row tiles, which are best run one after the other to share keys in
// L2. A fixed stride then gives each block the long one and the short one in turn.
bool pairs_off(const Kernel& kernel, const Schedule& schedule) {
  return kernel.family == Family::kSm90 && kernel.pass != Pass::kDecode && schedule.tiles == 2 &&
         kernel.rows <= 128;
}

void order_works(const Call& call, const Params& params, const Kernel& kernel, Schedule& schedule) {
  const Problem& problem = params.problem;
  const bool bounded_left = problem.window_left < kUnbounded;
  const bool bounded_right = problem.window_right < kUnbounded;
  const bool is_banded = (bounded_left || bounded_right) && !pairs_off(kernel, schedule);
  const bool uneven = is_banded || params.mask || is_ragged(params.inputs.q_rows) ||
                      is_ragged(params.inputs.kv_rows);
  schedule.last_tile_first = schedule.transposed ? bounded_left && !bounded_right : bounded_right;

  const int sum_bytes = sums_dq(kernel.pass) ? 4 * problem.head_qk : 0;
  const int column_bytes =
      (element_bytes(problem.dtype) * (problem.head_qk + problem.head_v) + sum_bytes) *
      schedule.heads_per_work;
  if (uneven) {
    schedule.cached_columns = kCacheBytes / column_bytes;
    schedule.min_section_works = kMinSectionWaves * most_blocks(call.target, kernel);
  }
  if (kernel.pass == Pass::kDecode && schedule.tiles <= 1) schedule.sharing_heads = schedule.heads;

  // A bias is the largest thing read, so the batch entries that share one run side by side.
  const Tensor& bias = params.inputs.bias;
  const bool is_shared = bias && bias.stride[0] == 0 && bias.stride[1] != 0 && bias.stride[2] != 0;
  if (is_shared && !schedule.list && schedule.cluster_size == 1) {
    schedule.batch_fastest = true;
    schedule.sharing_heads = problem.batch;
    schedule.cached_columns /= problem.batch;
  }
  if (!schedule.list) {
    const int columns = (schedule.transposed ? problem.q : problem.kv).max_length;
    set_sections(
        problem,
        schedule.section_heads_for(schedule.heads * problem.batch, schedule.tiles, columns),
        schedule);
    schedule.order = mask_order_for(params, kernel, schedule);
  }
  if (needs_counter(call.target, params, kernel, schedule, uneven)) {
    schedule.next_work = schedule.list ? schedule.listed + 1 : take_counter(call);
  }
}

}  // namespace

Schedule schedule_for(const Call& call, const Params& params, const Kernel& kernel) {
  Schedule schedule;
  schedule.transposed = rows_are_keys(kernel.pass);
  schedule.tile_rows = kernel.rows;
  assign_heads(call, params, kernel, schedule);
  count_works(call, params, kernel.pass != Pass::kWholeBackward, schedule);
  order_works(call, params, kernel, schedule);
  return schedule;
}

Schedule schedule_queries(const Call& call, const Params& params) {
  Schedule schedule;
  schedule.tile_rows = kPreparedQueries;
  schedule.heads = schedule.sharing_heads = params.problem.heads;
  count_works(call, params, true, schedule);
  set_sections(params.problem, params.problem.heads, schedule);
  return schedule;
}

}  // namespace te_attn::flash
