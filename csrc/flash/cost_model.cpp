#include "flash/cost_model.h"

#include <cmath>

#include "flash/sliced/choice.h"

namespace te_attn::flash {
namespace {

constexpr int kMinSplitKeys = 256;
constexpr int kMostWaves = 8;  // more splits than fill these gain nothing
// For each multiprocessor, in the sm80 family. With more than this in flight, memory delivers less.
constexpr int kDecodeBytesInFlight = 64 << 10;
constexpr double kSaturatingShare = 0.72;  // of that, under which memory waits for the blocks

// What one multiprocessor takes for a score, for each column of q and of v. Below a certain width
// the softmax sets the pace.
constexpr double kScoreTime = 3.4e-7;
constexpr int kNarrowestWidth = 170;
constexpr double kWorkColumns = 100;  // starting and finishing a work costs as much as these
constexpr double kMemoryRate = 3e6;   // bytes
constexpr double kMergeTime = 5.5;    // apart from moving the parts

double mean_length(const Extent& extent, int batch) {
  return extent.packed ? smaller<double>(1.0 * extent.rows / batch, extent.max_length)
                       : extent.rows;
}

// The columns that a row tile visits, on average and at the most.
std::pair<double, double> visited_columns(const Problem& problem, const Kernel& kernel,
                                          int packed) {
  const bool transposed = rows_are_keys(kernel.pass);
  const Extent &down = transposed ? problem.kv : problem.q,
               &across = transposed ? problem.q : problem.kv;
  const double rows = down.max_length, columns = across.max_length;
  const double band = 1.0 + problem.window_left + problem.window_right;
  const bool is_causal = problem.window_right < kUnbounded;
  // Groups of rows skip the softmax of a tile that they do not see, which halves the ragged edges.
  const double edge = smaller(rows, 1.0 * kernel.rows / packed) / 2;
  const double most = smaller(columns, band + edge + kernel.columns);
  const double typical = smaller(columns, 2 * mean_length(across, problem.batch));
  const double mean = is_causal ? typical - (smaller(rows, typical) - edge) / 2 : typical;
  return {clamped(mean, 1.0, most), most};
}

double time_with_splits(const Target& target, const Params& params, const Kernel& kernel,
                        int splits) {
  const Problem& problem = params.problem;
  const auto [mean, most] = visited_columns(problem, kernel, packed_heads(params, kernel));
  const int width = problem.head_qk + (kernel.needs_values_in_keys ? 0 : problem.head_v);
  // The taller a tile, the less often an arbitrary mask hides all of it.
  const double masking = params.mask ? (256.0 + kernel.rows) / 384 : 1;
  const auto work_time = [&](double columns) {
    return masking * columns * kernel.rows *
           larger(kernel.head_qk + kernel.head_v, kNarrowestWidth) * kScoreTime / kernel.pace;
  };
  // With one buffer for what it holds, a kernel cannot overlap one work with the next. A decoding
  // kernel must also gather its queries.
  const double fixed_columns = kWorkColumns * (kernel.pass == Pass::kDecode ? 2.5
                                               : kernel.stores_by_tma       ? 1
                                                                            : 1.5);
  const auto whole_tiles = [&](double columns) {
    return std::ceil(columns / splits / kernel.columns) * kernel.columns + fixed_columns;
  };
  // Works of many lengths fill each other's gaps, and equal ones run in waves.
  const double waves = 1.0 * row_tiles(target, params, kernel) * splits / target.multiprocessors;
  const double longest = whole_tiles(most);
  const double typical = clamped(mean / splits + kernel.columns / 2 + fixed_columns,
                                 kernel.columns + fixed_columns, longest);
  const double computing =
      work_time(mean > 0.9 * most ? std::ceil(waves) * longest : larger(waves * typical, longest));
  const double keys = problem.batch * smaller(most, mean_length(problem.kv, problem.batch));
  const double reading = 2.0 * width * keys * problem.kv_heads / kMemoryRate;
  const double queries = problem.batch * mean_length(problem.q, problem.batch) * problem.heads;
  const double part_bytes = queries * problem.head_v * sizeof(float) * splits;
  // Computing and reading overlap, but not perfectly.
  return std::hypot(computing, reading) +
         (splits > 1 ? kMergeTime + 6 * part_bytes / kMemoryRate : 0);
}

}  // namespace

int keys_per_tile(const Problem& problem, const Kernel& kernel) {
  const int queries = smaller(problem.q.max_length, kernel.rows);
  return smaller<int64_t>(problem.kv.max_length,
                          int64_t{problem.window_left} + problem.window_right + queries);
}

int64_t row_tiles(const Target& target, const Params& params, const Kernel& kernel) {
  const Problem& problem = params.problem;
  const bool transposed = rows_are_keys(kernel.pass);
  const Extent& extent = transposed ? problem.kv : problem.q;
  const int packed = packed_heads(params, kernel);
  const double if_all_long = std::ceil(1.0 * extent.max_length * packed / kernel.rows);
  const double if_ragged =
      larger(mean_length(extent, problem.batch) * packed / kernel.rows + 0.5, 1.0);
  const int heads = transposed ? problem.kv_heads * target.key_parts : problem.heads / packed;
  return (extent.packed ? smaller(if_all_long, if_ragged) : if_all_long) * problem.batch * heads;
}

int key_splits(const Target& target, const Params& params, const Kernel& kernel) {
  if (kernel.pass != Pass::kDecode || params.problem.batch_invariant) return 1;
  if (kernel.family == Family::kSliced) return sliced::key_splits(target, params, kernel);
  const int64_t tiles = larger<int64_t>(row_tiles(target, params, kernel), 1);
  const int most = larger(keys_per_tile(params.problem, kernel) / kMinSplitKeys, 1);
  const auto filling = [&](int waves) {
    return clamped<int64_t>(waves * target.multiprocessors / tiles, 1, most);
  };
  if (kernel.family == Family::kSm80) {
    const int tile_bytes =
        (kernel.encoding == Encoding::kWide ? 2 : 1) * kernel.columns * kernel.head_qk;
    const int resident = target.shared_limit / kernel.shared_bytes;
    const int wanted =
        kernel.joins_parts ? 1 : smaller(resident, kDecodeBytesInFlight / tile_bytes);
    int splits = filling(wanted), more = splits + 1;
    if (kernel.joins_parts && splits < 12) {
      // Clusters spread best over the multiprocessors if their size is a power of two.
      splits = 1 << std::ilogb(splits), more = 2 * splits;
    }
    const bool starves = tiles * splits < kSaturatingShare * wanted * target.multiprocessors;
    return starves && more <= filling(resident) ? more : splits;
  }
  int best = 1;
  double least = time_with_splits(target, params, kernel, best);
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const double time = time_with_splits(target, params, kernel, filling(waves));
    if (time < 0.95 * least) best = filling(waves), least = time;
  }
  return best;
}

double estimated_time(const Target& target, const Params& params, const Kernel& kernel) {
  return time_with_splits(target, params, kernel, key_splits(target, params, kernel));
}

}  // namespace te_attn::flash
