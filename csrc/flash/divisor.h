// A positive integer that kernels divide by. Finding a work item takes several divisions one after
// another, and the hardware has no instruction for them.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace te_attn::flash {

class Divisor {
 public:
  Divisor(int value = 1) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), larger(value, 1));
  }

  TE_HOST_DEVICE operator int() const { return value_; }

  // Exact for numbers under 2^31.
  TE_HOST_DEVICE int quotient(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{2 * number} * multiplier_ >> 32) >> shift_;
  }
  TE_HOST_DEVICE int remainder(uint32_t number) const { return number - quotient(number) * value_; }

 private:
  int value_, shift_ = 0;
  uint32_t multiplier_;
};

}  // namespace te_attn::flash
