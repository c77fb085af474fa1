// What a problem may have beyond causality, a window and lengths, and which of it a kernel serves.
#pragma once

#include "common/portable.h"

namespace te_attn::flash {

enum Feature : unsigned {
  kSoftcap = 1,
  kBias = 2,
  kAlibi = 4,
  kDropout = 8,
  kMasks = 16,  // an arbitrary mask, or padding given as a mask
  // Whatever is too rare for kernels of its own: pages on mma.sync, a scale that cannot be folded
  // into the exponential, a bias that TMA cannot read, dropout in a shard, the maximum logit with
  // batch invariance.
  kRare = 32,
  kScaledBias = 64,    // beside kBias, if it comes before the scale
  kFloat32Bias = 128,  // beside kBias, in the sm90 family. Elsewhere it is rare
};

// A run-time test splits a kernel's loop into blocks that the compiler cannot interleave, which
// costs up to a quarter of its speed. So each common feature has a variant that is sure of it.
template <unsigned kSure, unsigned kTested>
struct Variant {
  static constexpr unsigned kRequired = kSure, kServed = kSure | kTested;

  TE_HOST_DEVICE static constexpr bool may_have(Feature feature) { return kServed & feature; }
  TE_HOST_DEVICE static constexpr bool has(Feature feature, unsigned features) {
    return (kRequired & feature) || (may_have(feature) && (features & feature));
  }
};

struct Plain : Variant<0, 0> {};
struct Masked : Variant<0, kMasks> {};
template <Feature... kFeatures>
struct With : Variant<(kFeatures | ...), kMasks> {};
// Being ready for masks costs a forward up to a tenth of its speed, and a backward little.
template <Feature... kFeatures>
struct Only : Variant<(kFeatures | ...), 0> {};
// Serves pre-scale biases too: one more multiplication costs little beside reading float32.
struct WithFloat32Bias : Variant<kBias | kFloat32Bias, kMasks | kScaledBias> {};
struct General : Variant<0, ~0u> {};

}  // namespace te_attn::flash
