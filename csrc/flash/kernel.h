// The catalogue of attention kernels.
#pragma once

#include <atomic>
#include <deque>
#include <tuple>
#include <typeinfo>

#include "flash/params.h"
#include "flash/pass.h"

namespace te_attn::flash {

// Where NVRTC finds a kernel: a template whose one argument is its configuration.
struct KernelTemplate {
  const char *header, *name;
};

struct Kernel {
  KernelTemplate source;
  const std::type_info *config, *storage;
  Family family;
  Pass pass;
  unsigned required_features, served_features;
  DType dtype;
  Encoding encoding;
  int head_qk, head_v;  // the largest that it takes
  int rows, columns;
  int threads, shared_bytes;
  int bias_stages, resident_blocks;
  bool stores_by_tma, folds_statistics, joins_parts, may_be_precise;
  Lengths lengths;
  float pace;  // its speed on whole tiles, as a fraction of the best kernel's for its pass
  bool needs_hopper = false, needs_values_in_keys = false;

  bool serves(unsigned features) const {
    return !(features & ~served_features) && !(required_features & ~features);
  }
};

struct CatalogueEntry : Kernel {
  explicit CatalogueEntry(const Kernel& kernel) : Kernel(kernel) {}

  template <typename... Arguments>
  void build(void (*instance)(Arguments...)) {
    function = reinterpret_cast<const void*>(instance);
  }

  const void* function = nullptr;  // null if it is left to be compiled at run time
  std::atomic<uint64_t> configured_devices{0};
};

// Which of tile/config.cuh's wrappers a kernel has.
enum class Precision { kOrdinary, kPrecise, kInvariantPrecise };

// A kernel as NVRTC compiles it.
struct KernelInstance {
  const Kernel* kernel;
  Precision precision;
  // With a score function, `kernel` only lends its tiles. tile/score_function.cuh takes the rest.
  bool is_scored = false;
  unsigned features = 0, trained_slots = 0;

  bool operator<(const KernelInstance& other) const {
    const auto key = [](const KernelInstance& each) {
      return std::tie(each.kernel, each.precision, each.is_scored, each.features,
                      each.trained_slots);
    };
    return key(*this) < key(other);
  }
};

// In the sm90 family the cost model chooses among kernels for the same job. In the others they
// stand in order of preference.
inline std::deque<CatalogueEntry>& catalogue() {
  static std::deque<CatalogueEntry> entries;
  return entries;
}

}  // namespace te_attn::flash
