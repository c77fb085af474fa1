// The widest vector that the compiler's flags allow, and elementary functions on it.
//
// This folder is compiled once per instruction set. All of it has internal linkage and it calls no
// shared inline function, of which the linker could keep a copy that the processor cannot run.
#pragma once

#include <cstdint>

#include "flash/cpu/tile_math.h"

namespace te_attn::flash_cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));

template <typename To>
inline To read(const void* source) {
  To value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <typename From>
inline void write(void* destination, From value) {
  __builtin_memcpy(destination, &value, sizeof value);
}

template <typename To, typename From>
inline To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

inline Floats floats(const float* source) { return read<Floats>(source); }
inline Floats splat(float value) { return value - Floats{}; }
inline Floats magnitude(Floats x) { return same_bits<Floats>(same_bits<Words>(x) & 0x7FFFFFFFu); }

using Quad = float __attribute__((vector_size(16)));

inline float total(Floats x) {
  Quad quads[kWidth / 4];
  write(quads, x);
  for (int index = 1; index < kWidth / 4; ++index) quads[0] += quads[index];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// Below this, exp counts as 0. Stopping short of float's range keeps slow subnormals out of sums.
constexpr float kNegligibleExponent = -70;

// exp(x) = power * (1 + excess)
struct Exponential {
  Floats power, excess;

  explicit Exponential(Floats x) {
    // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    constexpr float kRounder = (3 << 22) + 127;
    const Floats rounded = x * kLog2E + kRounder;
    power = same_bits<Floats>(same_bits<Words>(rounded) << 23);
    const Floats rest = x - (rounded - kRounder) * kLn2;
    // The minimax fit to expm1 within ln(2) / 2, off by at most 1.4e-8 of it. Pairing the terms
    // (Estrin's scheme) halves the chain of steps that wait for each other.
    const Floats square = rest * rest;
    const Floats low = rest * 0.166665435f + 0.49999997f;
    const Floats high = square * 0.00138825213f + (rest * 0.00836652052f + 0.0416672006f);
    excess = square * (square * high + low) + rest;
  }
};

// For x that is at most a little above 0. NaN stays NaN.
inline Floats exponential(Floats x) {
  const Exponential parts(x);
  return x < kNegligibleExponent ? Floats{} : parts.power * parts.excess + parts.power;
}

inline Floats hyperbolic_tangent(Floats x) {
  const Floats exponent = -2 * magnitude(x);
  const Exponential parts(exponent < kNegligibleExponent ? splat(kNegligibleExponent) : exponent);
  const Floats exp_minus_one = parts.power * parts.excess + (parts.power - 1);
  const Floats negative = exp_minus_one / (exp_minus_one + 2);
  return x < 0 ? negative : -negative;
}

}  // namespace
}  // namespace te_attn::flash_cpu
