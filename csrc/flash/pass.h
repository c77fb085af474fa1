// The jobs that attention kernels do.
#pragma once

#include "common/portable.h"

namespace te_attn::flash {

enum class Family { kSm80, kSm90, kSliced };

enum class Pass {
  kForward,
  kDecode,  // a forward for few queries: heads share a row tile, and the keys are split
  kDq,
  kDk,
  kDv,
  kDkDv,
  kDqDk,  // this and the next add up dq with atomics
  kDqDkDv,
  kWholeBackward,  // one block holds all of a sequence's keys, and so finishes dq itself
  kDbias,
};

TE_HOST_DEVICE constexpr bool sums_dq(Pass pass) {
  return pass == Pass::kDqDk || pass == Pass::kDqDkDv;
}
// Whether a pass whose rows are keys works on dq as well.
TE_HOST_DEVICE constexpr bool also_makes_dq(Pass pass) {
  return sums_dq(pass) || pass == Pass::kWholeBackward;
}
TE_HOST_DEVICE constexpr bool makes_dk(Pass pass) {
  return pass == Pass::kDk || pass == Pass::kDkDv || also_makes_dq(pass);
}
TE_HOST_DEVICE constexpr bool makes_dv(Pass pass) {
  return pass == Pass::kDv || (makes_dk(pass) && pass != Pass::kDk && pass != Pass::kDqDk);
}
TE_HOST_DEVICE constexpr bool is_forward(Pass pass) {
  return pass == Pass::kForward || pass == Pass::kDecode;
}
TE_HOST_DEVICE constexpr bool rows_are_keys(Pass pass) { return makes_dk(pass) || makes_dv(pass); }

// The sequences that a kernel is meant for. In the sm80 family a large tile pays only where rows
// see many columns, and a small one only where a sequence fits into it.
enum class Lengths { kAny, kLong, kShort };
constexpr int kLongestShortSequence = 64;

}  // namespace te_attn::flash
