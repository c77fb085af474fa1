#include "flash/dispatch.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <vector>

#include "flash/cost_model.h"
#include "flash/run_time.h"
#include "flash/score_function.h"
#include "flash/sliced/choice.h"
#include "flash/sm90/tensor_maps.h"

namespace te_attn::flash {
namespace {

constexpr int kMaxDecodeQueries = 16, kMaxDecodeRows = 64;  // in the sm80 family
constexpr int kFewestHopperKeys = 256;                      // for which a large block's start pays
constexpr int kSmallestPageBox = 8;                         // the period of the swizzle

// Hopper's family if TMA can read the call's tensors.
Family unsliced_family_for(const Call& call, const Params& params, Pass pass) {
  const bool is_matrix = params.gradients.dbias.size[2] > 1;
  if (pass == Pass::kDbias && !(is_matrix && sm90::can_map_bias(params))) return Family::kSm80;
  const bool maps_pages = pass == Pass::kDecode && params.inputs.k.size[1] % kSmallestPageBox == 0;
  if (params.inputs.page_table && !maps_pages) return Family::kSm80;
  return sm90::can_map(params) ? call.target.family : Family::kSm80;
}

Family family_for(const Call& call, const Params& params, Pass pass) {
  const bool is_sliced = sliced::serves(call.target, params.problem, params.inputs, pass);
  return is_sliced ? Family::kSliced : unsliced_family_for(call, params, pass);
}

// Wide heads whose values are the keys' first columns.
bool is_latent(const Target& target, const Params& params) {
  return sliced::has_values_in_keys(target, params.inputs) &&
         sliced::serves(target, params.problem, params.inputs, Pass::kDecode);
}

unsigned features_in(Family family, Pass pass, const Params& params) {
  const bool stages_bias = family == Family::kSm90 || pass != Pass::kDbias;
  const bool is_float32 = params.inputs.bias && params.bias_words() == 2;
  const bool has_float32_kernels = family == Family::kSm90 && pass != Pass::kDbias;
  const bool is_usual_bias = (!is_float32 || has_float32_kernels) && sm90::can_map_bias(params);
  const bool is_rare = (stages_bias && params.inputs.bias && !is_usual_bias) ||
                       (family != Family::kSm90 && params.inputs.page_table);
  const unsigned float32_bias = is_float32 && has_float32_kernels ? kFloat32Bias : 0;
  // Any kernel that has room for ALiBi has room for a score function in its place.
  return params.features | float32_bias | (is_rare ? kRare : 0) |
         (params.score_on_host ? kAlibi : 0);
}

std::tuple<int, int, int> size_of(const Kernel& kernel) {
  return {kernel.lengths == Lengths::kShort ? kernel.rows : kUnbounded, kernel.head_qk,
          kernel.head_v};
}

// The kernels for one pass: the smallest first, and otherwise in the catalogue's order.
const std::vector<CatalogueEntry*>& candidates(Pass pass, Family family, DType dtype) {
  using Index = std::map<std::tuple<Pass, Family, DType>, std::vector<CatalogueEntry*>>;
  static const Index::mapped_type none;
  static const Index index = [] {
    Index index;
    for (CatalogueEntry& kernel : catalogue()) {
      index[{kernel.pass, kernel.family, kernel.dtype}].push_back(&kernel);
    }
    for (auto& [job, kernels] : index) {
      std::stable_sort(kernels.begin(), kernels.end(), [](const Kernel* one, const Kernel* other) {
        return size_of(*one) < size_of(*other);
      });
    }
    return index;
  }();
  const auto found = index.find({pass, family, dtype});
  return found == index.end() ? none : found->second;
}

bool have_same_heads(const Kernel& one, const Kernel& other) {
  return one.head_qk == other.head_qk && one.head_v == other.head_v;
}

// A short decoding kernel, against the forward that would give each head a tile of its own.
bool packing_pays(const Kernel& kernel, const Params& params) {
  const Problem& problem = params.problem;
  const int queries = problem.q.max_length, keys = problem.kv.max_length;
  if (queries >= kLongestShortSequence) return false;
  const int rows = queries * params.group;
  const bool is_one_warp = kernel.rows <= kMaxDecodeQueries;
  const bool suits_keys =
      is_one_warp ? keys <= kernel.columns : keys < kFewestHopperKeys && rows > kMaxDecodeQueries;
  const bool fits_half_tile = larger(queries, keys) <= kLongestShortSequence / 2;
  const int unpacked_rows = params.group * kLongestShortSequence / (fits_half_tile ? 2 : 1);
  return suits_keys && round_up(rows, kernel.rows) < (is_one_warp ? 0.8 : 0.9) * unpacked_rows;
}

// A block of sm80/decode.cuh is so large that only two fit a multiprocessor. So unless all of them
// run at once, each must read enough keys and values to hide the time that it takes to start.
bool joining_pays(const Kernel& kernel, const Target& target, const Params& params) {
  constexpr int kFewestElements = 1 << 15;
  const int64_t keys = keys_per_tile(params.problem, kernel);
  return keys * (kernel.head_qk + kernel.head_v) >= kFewestElements ||
         row_tiles(target, params, kernel) <= 2 * target.multiprocessors;
}

// Blocks of one warp are slow to finish, so they pay only if all of them run at once, and either
// the large ones would not or the keys are very many. Batch invariance rules the large ones out.
bool streaming_pays(const Kernel& kernel, const Target& target, const Params& params) {
  const double per_multiprocessor =
      1.0 * row_tiles(target, params, kernel) / target.multiprocessors;
  if (!target.long_rows) return false;
  if (params.problem.batch_invariant) return per_multiprocessor > 1;
  constexpr int kManyElements = 1 << 21;
  const int64_t keys = keys_per_tile(params.problem, kernel);
  const int fewest = keys * (kernel.head_qk + kernel.head_v) >= kManyElements ? 1 : 2;
  return per_multiprocessor > fewest &&
         per_multiprocessor <= target.shared_limit / kernel.shared_bytes;
}

bool suits_lengths(const Kernel& kernel, const Target& target, const Params& params) {
  const Problem& problem = params.problem;
  if (kernel.family == Family::kSliced) return sliced::suits(kernel, target, params);
  if (kernel.needs_values_in_keys != is_latent(target, params)) return false;
  if (kernel.joins_parts) return joining_pays(kernel, target, params);
  if (kernel.lengths == Lengths::kAny) return true;
  if (kernel.lengths == Lengths::kLong) return streaming_pays(kernel, target, params);
  if (kernel.pass == Pass::kDecode) return packing_pays(kernel, params);
  if (kernel.pass != Pass::kWholeBackward) {
    return problem.q.max_length <= kernel.rows && problem.kv.max_length <= kernel.columns;
  }
  // This pass is wrong for longer keys, so it cannot go by what the caller promises of a buffer.
  return !problem.q.packed && !problem.kv.packed && problem.kv.rows <= kernel.rows &&
         problem.q.rows <= 2 * kernel.rows;
}

// A row's bits depend on where its keys are cut into tiles, and on nothing else about a kernel.
bool keeps_rows_invariant(const Kernel& kernel, const Problem& problem) {
  const int head = larger(problem.head_qk, problem.head_v);
  return !kernel.joins_parts && kernel.columns == (head <= 128 ? 128 : head <= 256 ? 64 : 32);
}

bool keeps_promises(const Kernel& kernel, const Params& params) {
  const Problem& problem = params.problem;
  if (is_precise(problem) && !kernel.may_be_precise) return false;
  if (is_forward(kernel.pass)) {
    return !problem.batch_invariant || problem.dtype == DType::kFloat32 ||
           keeps_rows_invariant(kernel, problem);
  }
  // dq is corrected after a single pass, when only a range can tell which keys a query saw.
  const bool hides_keys = params.features & ~(kAlibi | kDropout);
  return !(is_precise(problem) && sums_dq(kernel.pass) && hides_keys);
}

// Among the kernels with the smallest heads that can run the problem.
CatalogueEntry* best_that_fits(const Call& call, const Params& params, Pass pass, Family family) {
  const Problem& problem = params.problem;
  const unsigned features = features_in(family, pass, params);
  CatalogueEntry* best = nullptr;
  double least = 0;
  for (CatalogueEntry* kernel : candidates(pass, family, problem.dtype)) {
    // Every head size has Plain kernels, and the paces of Masked ones do not compare with theirs.
    if (!features && kernel->served_features == Masked::kServed) continue;
    if (kernel->head_qk < problem.head_qk || kernel->head_v < problem.head_v ||
        kernel->encoding != problem.encoding || !kernel->serves(features) ||
        !keeps_promises(*kernel, params) || !suits_lengths(*kernel, call.target, params) ||
        kernel->shared_bytes > call.target.shared_limit ||
        !(kernel->function || call.target.run_time)) {
      continue;
    }
    if (family != Family::kSm90) return kernel;
    if (best && !have_same_heads(*kernel, *best)) break;
    const double time = estimated_time(call.target, params, *kernel);
    if (!best || time < least) best = kernel, least = time;
  }
  return best;
}

// The sm90 family's decoding kernel, if it should be faster than any other.
CatalogueEntry* hopper_decoding_kernel(const Call& call, const Params& params) {
  if (family_for(call, params, Pass::kDecode) != Family::kSm90) return nullptr;
  CatalogueEntry* kernel = best_that_fits(call, params, Pass::kDecode, Family::kSm90);
  if (!kernel) return nullptr;
  const Target& target = call.target;
  const int queries = params.problem.q.max_length;
  const bool has_few_rows = int64_t{queries} * params.group <= kMaxDecodeQueries;
  // More rows and wide heads give wgmma enough to do on fewer keys.
  const bool starts_sooner =
      !has_few_rows && queries < kLongestShortSequence && kernel->head_qk > 64;
  if (keys_per_tile(params.problem, *kernel) < kFewestHopperKeys / (starts_sooner ? 2 : 1))
    return nullptr;
  if (has_few_rows) {
    // So few rows leave wgmma nothing to do. But TMA gathers pages faster, unless they hold e4m3.
    if (params.inputs.page_table && kernel->encoding == Encoding::kWide) return kernel;
    const Kernel* small = best_that_fits(call, params, Pass::kDecode, Family::kSm80);
    const bool streams = small && (small->joins_parts || small->lengths == Lengths::kLong ||
                                   small->encoding == Encoding::kE4m3Cache);
    return streams && packed_heads(params, *small) == params.group ? nullptr : kernel;
  }
  if (params.inputs.page_table || queries <= kMaxDecodeQueries) return kernel;
  const Kernel* ordinary = best_that_fits(call, params, Pass::kForward, Family::kSm90);
  // The model is too rough to leave the ordinary forward for a small gain.
  const bool pays =
      estimated_time(target, params, *kernel) < 0.97 * estimated_time(target, params, *ordinary);
  return pays ? kernel : nullptr;
}

CatalogueEntry* hopper_latent_kernel(const Call& call, const Params& params) {
  const bool applies = is_latent(call.target, params) &&
                       unsliced_family_for(call, params, Pass::kDecode) == Family::kSm90;
  return applies ? best_that_fits(call, params, Pass::kDecode, Family::kSm90) : nullptr;
}

Precision precision_of(const Problem& problem, Pass pass) {
  if (!is_precise(problem)) return Precision::kOrdinary;
  if (is_forward(pass)) {
    return problem.batch_invariant ? Precision::kInvariantPrecise : Precision::kPrecise;
  }
  return pass == Pass::kDq || sums_dq(pass) ? Precision::kPrecise : Precision::kOrdinary;
}

// Null in a dry run.
const void* function_of(const Call& call, const Params& params, CatalogueEntry& kernel) {
  const Target& target = call.target;
  KernelInstance instance{&kernel, precision_of(params.problem, kernel.pass)};
  if (const ScoreArguments* score = params.score_on_host) {
    instance = {&kernel, instance.precision, true, params.features,
                trained_slots(*score, kernel.pass)};
  }
  if (kernel.function && instance.precision == Precision::kOrdinary && !instance.is_scored) {
    const uint64_t bit = target.device < 64 ? uint64_t{1} << target.device : 0;
    if (!call.is_dry_run() && !(kernel.configured_devices & bit)) {
      allow_shared_memory(kernel.function, launched_shared_bytes(kernel));
      kernel.configured_devices |= bit;
    }
    return kernel.function;
  }
  if (!target.run_time) throw std::runtime_error("te_attn needs NVRTC for this problem");
  if (call.run_time_launches) call.run_time_launches->push_back(instance);
  return call.is_dry_run() ? nullptr : target.run_time->load(instance, target.device);
}

}  // namespace

CatalogueEntry* find_kernel(const Call& call, const Params& params, Pass pass) {
  const Family family = family_for(call, params, pass);
  CatalogueEntry* kernel = best_that_fits(call, params, pass, family);
  if (!kernel || !rows_are_keys(pass) || pass == Pass::kWholeBackward) return kernel;
  // Every head size has a dq pass. More passes at that size beat fewer at a larger one.
  const Kernel* dq = best_that_fits(call, params, Pass::kDq, family);
  return dq && have_same_heads(*dq, *kernel) ? kernel : nullptr;
}

CatalogueEntry* find_decoding_kernel(const Call& call, const Params& params) {
  if (family_for(call, params, Pass::kDecode) == Family::kSliced) {
    const Kernel* ordinary = find_kernel(call, params, Pass::kForward);
    if (ordinary && !sliced::should_decode(call.target, params, *ordinary)) return nullptr;
    CatalogueEntry* kernel = hopper_latent_kernel(call, params);
    return kernel ? kernel : find_kernel(call, params, Pass::kDecode);
  }
  if (CatalogueEntry* kernel = hopper_decoding_kernel(call, params)) return kernel;
  // With a bias, decoding kernels are General. Unless they can pack heads, the short forward that
  // is compiled for a bias is faster.
  if (call.target.family == Family::kSm80 && params.features == kBias && params.group == 1 &&
      params.problem.kv.max_length <= kLongestShortSequence && !params.inputs.page_table) {
    return nullptr;
  }
  const int queries = params.problem.q.max_length;
  if (queries >= kLongestShortSequence) return nullptr;
  const bool are_few = queries <= kMaxDecodeQueries && queries * params.group <= kMaxDecodeRows;
  CatalogueEntry* kernel = best_that_fits(call, params, Pass::kDecode, Family::kSm80);
  if (!kernel || packed_heads(params, *kernel) != params.group) return nullptr;
  return are_few || kernel->lengths == Lengths::kShort ? kernel : nullptr;
}

CatalogueEntry& require_kernel(const Call& call, const Params& params, Pass pass) {
  if (CatalogueEntry* kernel = find_kernel(call, params, pass)) return *kernel;
  throw std::logic_error("te_attn has no flash kernel for this problem on this device");
}

// wgmma reads folded statistics twice over, as both halves of one operand. compute-sanitizer takes
// the second half to lie after the first, and reports an error unless there is room for it.
int launched_shared_bytes(const Kernel& kernel) {
  constexpr int kBytesPerQuery = 16, kMostOnHopper = 227 << 10;
  if (!kernel.folds_statistics) return kernel.shared_bytes;
  return smaller(kernel.shared_bytes + kBytesPerQuery * kernel.columns, kMostOnHopper);
}

void launch_kernel(const Call& call, Params& params, CatalogueEntry& kernel, int64_t works) {
  if (works > INT32_MAX) throw std::length_error("te_attn: the problem has too many tiles");
  const void* function = function_of(call, params, kernel);
  if (call.is_dry_run()) return;
  const auto launch = [&](int64_t blocks, int cluster_size, const auto&... maps) {
    const auto with = [&](const auto& arguments) {
      call.launch_clusters(function, blocks, cluster_size, kernel.threads,
                           launched_shared_bytes(kernel), arguments, maps...);
    };
    params.score_on_host ? with(ScoredParams{params, *params.score_on_host}) : with(params);
  };
  if (kernel.family != Family::kSm90) return launch(works, params.schedule.cluster_size);
  params.stages_bias = kernel.bias_stages >= params.bias_words() && sm90::can_map_bias(params);
  if (params.inputs.page_table) {
    params.page_box_rows = std::gcd(params.inputs.k.size[1], kernel.columns);
  }
  launch(smaller<int64_t>(works, most_blocks(call.target, kernel)), 1,
         sm90::encode_tensor_maps(params, kernel));
}

}  // namespace te_attn::flash
