#include "flash/cost_model.h"

#include <cmath>
#include <numeric>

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
constexpr double kLoneBlockTime = 1.5;  // of a block that was meant to share its multiprocessor
constexpr double kMemoryRate = 4e6;     // bytes
constexpr double kMergeTime = 4.8;      // apart from moving the parts

double mean_length(const Extent& extent, int batch) {
  return extent.packed ? smaller<double>(1.0 * extent.rows / batch, extent.max_length)
                       : extent.rows;
}

// Starting and finishing a work costs as much as so many columns. With one buffer for what it
// holds, a kernel cannot overlap one work with the next. A decoding kernel must also gather its
// queries.
double fixed_columns(const Kernel& kernel) {
  if (kernel.pass == Pass::kDecode) return 250;
  return (45 + 0.4 * kernel.columns) * (kernel.stores_by_tma ? 1 : 1.5);
}

// How many columns the row tiles visit, before they are rounded up to whole tiles.
struct Visits {
  double most;    // for one tile of any sequence
  double tiles;   // how many a typical sequence has
  double last;    // for the one of those that sees most
  double others;  // the mean of the rest
};

Visits visits_of(const Problem& problem, const Kernel& kernel, int packed) {
  const bool transposed = rows_are_keys(kernel.pass);
  const Extent &down = transposed ? problem.kv : problem.q,
               &across = transposed ? problem.q : problem.kv;
  const double height = 1.0 * kernel.rows / packed;
  // Groups of rows skip the softmax of a tile that they do not see, which halves a window's edges.
  const double edge = smaller<double>(down.max_length, height) / 2;
  const double band = 1.0 + problem.window_left + problem.window_right;
  const double most = smaller<double>(across.max_length, band + edge + kernel.columns);
  // Long sequences hold more than their share of the tiles.
  const double columns =
      smaller<double>(across.max_length, mean_length(across, problem.batch) * 4 / 3);
  const double last = smaller(columns, most);
  const double rows = clamped<double>(down.max_length, 1, larger(columns, 1.0));
  const double tiles = std::ceil(rows / height);
  if (problem.window_right >= kUnbounded) return {most, tiles, last, last};
  // With the partly empty tile at the end that sees least, all the others see fewer columns too.
  // That is so if rows are keys, and after move_idle_groups_to_first_tile.
  const double idle_rows = tiles * height - rows;
  const bool moves_groups = kernel.rows > kernel.columns && kernel.pass != Pass::kDecode;
  const double shift = transposed ? idle_rows : moves_groups * 64 * std::floor(idle_rows / 64);
  return {most, tiles, last, smaller(columns - rows + tiles * height / 2 - shift, last)};
}

double time_with_splits(const Target& target, const Params& params, const Kernel& kernel,
                        int splits) {
  const Problem& problem = params.problem;
  const auto [most, tiles, last, others] = visits_of(problem, kernel, packed_heads(params, kernel));
  const int width = problem.head_qk + (kernel.needs_values_in_keys ? 0 : problem.head_v);
  // The taller a tile, the less often an arbitrary mask hides all of it.
  const double masking = params.mask ? (256.0 + kernel.rows) / 384 : 1;
  const auto work_time = [&](double columns) {
    return masking * columns * kernel.rows *
           larger(kernel.head_qk + kernel.head_v, kNarrowestWidth) * kScoreTime / kernel.pace;
  };
  const double fixed = fixed_columns(kernel);
  const auto whole_tiles = [&](double columns) {
    return larger(std::ceil(columns / splits / kernel.columns), 1.0) * kernel.columns + fixed;
  };
  const double longest = whole_tiles(most), of_last = whole_tiles(last);
  const double rounding = (kernel.columns - std::gcd(kernel.columns, kernel.rows)) / 2;
  const double of_others =
      others < last ? clamped(others / splits + rounding + fixed, whole_tiles(0), of_last)
                    : of_last;
  const double typical = (of_last + (tiles - 1) * of_others) / tiles;
  // Works of many lengths fill each other's gaps, and equal ones run in waves.
  const double waves = 1.0 * row_tiles(target, params, kernel) * splits / target.multiprocessors;
  const double columns =
      typical > 0.9 * longest ? std::ceil(waves) * longest : (waves + 0.5) * typical;
  const double computing =
      work_time(larger(columns, longest * (kernel.resident_blocks > 1 ? kLoneBlockTime : 1)));
  const double keys = problem.batch * smaller(most, mean_length(problem.kv, problem.batch));
  const double reading = 2.0 * width * keys * problem.kv_heads / kMemoryRate;
  const double queries = problem.batch * mean_length(problem.q, problem.batch) * problem.heads;
  const double part_bytes = queries * problem.head_v * sizeof(float) * splits;
  // Computing and reading overlap, but not perfectly.
  return std::hypot(computing, reading) +
         (splits > 1 ? kMergeTime + 3 * part_bytes / kMemoryRate : 0);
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
