// The catalogue of compiled attention kernels.
#pragma once

#include <atomic>
#include <deque>

#include "flash/params.h"

namespace te_attn::flash {

enum class Family { kSm80, kSm90 };

enum class Pass {
  kForward,
  kDecode,  // a forward for few queries: heads share a row tile, and the keys are split
  kDq,
  kDk,
  kDv,
  kDkDv,
  kDqDk,  // this and the next add up dq with atomics
  kDqDkDv,
  kDbias,
};

TE_HOST_DEVICE constexpr bool sums_dq(Pass pass) {
  return pass == Pass::kDqDk || pass == Pass::kDqDkDv;
}
TE_HOST_DEVICE constexpr bool makes_dk(Pass pass) {
  return pass == Pass::kDk || pass == Pass::kDkDv || sums_dq(pass);
}
TE_HOST_DEVICE constexpr bool makes_dv(Pass pass) {
  return pass == Pass::kDv || pass == Pass::kDkDv || pass == Pass::kDqDkDv;
}
TE_HOST_DEVICE constexpr bool rows_are_keys(Pass pass) { return makes_dk(pass) || makes_dv(pass); }

// A large tile pays only where rows see many columns.
enum class Suits { kAny, kLongRows };

struct Kernel {
  const void* function;
  Family family;
  Pass pass;
  unsigned required_features, served_features;
  DType dtype;
  int head_qk, head_v;  // the largest that it takes
  int rows, columns;
  int threads, shared_bytes;
  int bias_stages;
  bool stores_by_tma;
  Suits suits;

  bool serves(unsigned features) const {
    return !(features & ~served_features) && !(required_features & ~features);
  }
};

struct CatalogueEntry : Kernel {
  explicit CatalogueEntry(const Kernel& kernel) : Kernel(kernel) {}
  std::atomic<uint64_t> configured_devices{0};
};

// Kernels for the same job stand in order of preference; the first that fits is used.
inline std::deque<CatalogueEntry>& catalogue() {
  static std::deque<CatalogueEntry> entries;
  return entries;
}

}  // namespace te_attn::flash
