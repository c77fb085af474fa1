// What a traced score function calls. te_attn/_core/score/operations.py has the list.
#pragma once

#include "flash/score_arguments.h"
#include "flash/tile/fragment.cuh"

namespace te_attn::flash {

struct ScorePosition {
  int batch, head, q_index, kv_index;
  int distance;  // q_index - kv_index, in a form that lets scores on one diagonal share their work
};

// What the element that a load reads depends on, beside the batch and the head.
enum class IndexedBy { kKey, kQuery, kDistance, kAnything };

// What the function's derivative by the score depends on.
enum class Slope { kOne, kOfPosition, kOfScore };

template <typename T>
constexpr bool kIsFloat = std::is_same_v<T, float>;

// Integers wrap, as torch's do.
template <typename T>
using Wrapping =
    std::conditional_t<kIsFloat<T>, T, std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;

template <typename T>
TE_DEVICE T sum(T a, T b) {
  return Wrapping<T>(a) + Wrapping<T>(b);
}
template <typename T>
TE_DEVICE T difference(T a, T b) {
  return Wrapping<T>(a) - Wrapping<T>(b);
}
template <typename T>
TE_DEVICE T product(T a, T b) {
  return Wrapping<T>(a) * Wrapping<T>(b);
}
template <typename T>
TE_DEVICE T unfused_product(T a, T b) {
  if constexpr (kIsFloat<T>) return __fmul_rn(a, b);
  return product(a, b);
}
template <typename T>
TE_DEVICE T negation(T a) {
  return -Wrapping<T>(a);
}
template <typename T>
TE_DEVICE T magnitude(T a) {
  if constexpr (kIsFloat<T>) return fabsf(a);
  return a < 0 ? negation(a) : a;
}
template <typename T>
TE_DEVICE T sign_of(T a) {
  return (a > 0) - (a < 0);
}

template <typename T>
TE_DEVICE T minimum(T a, T b) {
  return smaller(a, b);
}
template <typename T>
TE_DEVICE T maximum(T a, T b) {
  return larger(a, b);
}
// NaN wins, as in torch.
TE_DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
TE_DEVICE float maximum(float a, float b) { return -minimum(-a, -b); }

template <typename T>
TE_DEVICE T round_down(T a) {
  if constexpr (kIsFloat<T>) return floorf(a);
  return a;
}
template <typename T>
TE_DEVICE T round_to_zero(T a) {
  if constexpr (kIsFloat<T>) return truncf(a);
  return a;
}
template <typename T>
TE_DEVICE T round_to_even(T a) {
  if constexpr (kIsFloat<T>) return rintf(a);
  return a;
}
template <typename Element>
TE_DEVICE float rounded_to(float a) {
  return unpack_pair<Element>(pack_pair<Element>(a, 0)).x;
}

// A kernel holds each operation some 250 times. Inlined, these two take ten seconds to compile.
__device__ __noinline__ inline float exact_fmod(float a, float b) { return fmodf(a, b); }
__device__ __noinline__ inline float exact_power(float a, float b) { return powf(a, b); }

// For a dividend up to the sign bit. A divisor is nearly always the same for a whole tile, which
// then takes one true division.
TE_DEVICE uint32_t high_product(uint32_t a, uint32_t b) { return __umulhi(a, b); }
TE_DEVICE uint64_t high_product(uint64_t a, uint64_t b) { return __umul64hi(a, b); }
template <typename Unsigned>
TE_DEVICE Unsigned quotient(Unsigned a, Unsigned b) {
  const Unsigned estimate = high_product(a, ~Unsigned{0} / larger<Unsigned>(b, 1));
  return estimate + (a - estimate * b >= b);
}

template <typename T>
TE_DEVICE T trunc_divide(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return truncf(a / b);
  } else {
    const T size = quotient<Wrapping<T>>(magnitude(a), magnitude(b));
    return (a ^ b) < 0 ? negation(size) : size;
  }
}
template <typename T>
TE_DEVICE T trunc_remainder(T a, T b) {
  if constexpr (kIsFloat<T>) return exact_fmod(a, b);
  return difference(a, product(trunc_divide(a, b), b));
}

TE_DEVICE bool have_opposite_signs(float rest, float b) { return rest != 0 && rest < 0 != b < 0; }

template <typename T>
TE_DEVICE T floor_divide(T a, T b) {
  if constexpr (kIsFloat<T>) {
    // Flooring a rounded quotient would disagree with the remainder.
    const float rest = exact_fmod(a, b);
    return b == 0 ? a * copysignf(kInfinity, b)
                  : rintf((a - rest) / b) - have_opposite_signs(rest, b);
  } else {
    const T signed_a = b < 0 ? negation(a) : a, flips = -T{signed_a < 0};
    return quotient<Wrapping<T>>(signed_a ^ flips, magnitude(b)) ^ flips;
  }
}
template <typename T>
TE_DEVICE T floor_remainder(T a, T b) {
  if constexpr (kIsFloat<T>) {
    const float rest = exact_fmod(a, b);
    return have_opposite_signs(rest, b) ? rest + b : rest;
  }
  return difference(a, product(floor_divide(a, b), b));
}

template <typename T>
__device__ __noinline__ T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || (base == -1 && exponent % 2 == 0) ? 1 : -(base == -1);
  T result = 1;
  for (; exponent; exponent /= 2, base = product(base, base)) {
    if (exponent % 2) result = product(result, base);
  }
  return result;
}
template <typename T>
TE_DEVICE T power(T base, T exponent) {
  if constexpr (kIsFloat<T>) {
    return exact_power(base, exponent);
  } else {
    return integer_power(base, exponent);
  }
}
template <typename T>
TE_DEVICE T fast_power(T base, T exponent) {
  if constexpr (!kIsFloat<T>) return power(base, exponent);
  const float size = exponent == 0 ? 1 : exp2f(exponent * __log2f(fabsf(base)));
  const float half = 0.5f * exponent, nan = __int_as_float(0x7FFFFFFF);
  const float sign_if_negative = half == rintf(half) ? 1 : exponent == rintf(exponent) ? -1 : nan;
  return base < 0 ? sign_if_negative * size : size;
}

template <typename T>
TE_DEVICE T complement(T a) {
  return std::is_same_v<T, bool> ? !a : ~int64_t{a};
}
template <typename T>
TE_DEVICE T shift_left(T a, T count) {
  return Wrapping<T>(count) < 8 * sizeof(T) ? Wrapping<T>(a) << count : 0;
}
template <typename T>
TE_DEVICE T shift_right(T a, T count) {
  return a >> smaller<Wrapping<T>>(count, 8 * sizeof(T) - 1);
}

TE_DEVICE float fast_reciprocal(float a) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(a));
  return a;
}
TE_DEVICE float fast_sqrt(float a) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(a));
  return a;
}
// The same angle within about half a turn of 0, where the hardware's sine is good to 1e-6. The
// library's takes a stack and a long slow path, for each of a lane's scores.
TE_DEVICE float nearest_angle(float a) {
  const float turns = rintf(a * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, a));
}

template <typename T>
TE_DEVICE T constant(const ScoreArguments& arguments, int slot) {
  if constexpr (kIsFloat<T>) return __int_as_float(arguments.constants[slot]);
  return arguments.constants[slot];
}

// A negative index counts from the end, and one that is still outside goes to the nearest element.
// This is assembly so that the compiler cannot drop a bound, on the grounds that an index which
// crosses it would come from undefined behaviour.
TE_DEVICE uint32_t bounded_index(int index, int size) {
  asm("{ .reg .s32 wrapped;"
      "add.s32 wrapped, %0, %1; min.u32 %0, %0, wrapped; min.s32 %0, %0, %2; max.s32 %0, %0, 0; }"
      : "+r"(index)
      : "r"(size), "r"(size - 1));
  return index;
}
TE_DEVICE uint32_t bounded_index(int64_t index, int size) {
  int narrow;
  asm("cvt.sat.s32.s64 %0, %1;" : "=r"(narrow) : "l"(index));
  return bounded_index(narrow, size);
}

// One element of a captured tensor.
class CapturedElement {
 public:
  template <typename... Indices>
  TE_DEVICE CapturedElement(const Tensor& tensor, Indices... indices) : tensor_(tensor) {
    [[maybe_unused]] int axis = 4 - sizeof...(Indices);
    ((index_[axis] = bounded_index(indices, tensor.size[axis]), ++axis), ...);
  }

  // These loads are free to be merged, but not to pass the wait for the previous kernel, as
  // read-only ones are.
  template <typename Stored>
  TE_DEVICE Stored read() const {
    const char* row = static_cast<const char*>(tensor_.data);
    TE_UNROLL
    for (int axis = 0; axis < 3; ++axis)
      row += index_[axis] * tensor_.stride[axis] * sizeof(Stored);
    const uint32_t step = tensor_.stride[3] * sizeof(Stored);  // the host checks that it fits
    const char* address = row + uint64_t{index_[3]} * step;
    if constexpr (sizeof(Stored) == 8) {
      uint64_t bits;
      asm("ld.global.b64 %0, [%1];" : "=l"(bits) : "l"(address));
      return reinterpret_cast<const Stored&>(bits);
    } else {
      uint32_t bits;
      asm("ld.global.u%2 %0, [%1];" : "=r"(bits) : "l"(address), "n"(8 * sizeof(Stored)));
      return reinterpret_cast<const Stored&>(bits);
    }
  }

  // Its place in a contiguous tensor of the same shape.
  TE_DEVICE int64_t place() const {
    int64_t place = 0;
    TE_UNROLL
    for (int axis = 0; axis < 4; ++axis) place = place * tensor_.size[axis] + index_[axis];
    return place;
  }

 private:
  const Tensor& tensor_;
  uint32_t index_[4] = {};
};

// A function's value at one score, and what it makes of that value's gradient. The compiler drops
// whatever a caller does not read.
template <int kLoads>
struct Evaluation {
  float value, score_gradient;
  float load_gradients[larger(kLoads, 1)];
  int64_t load_places[larger(kLoads, 1)];
};

}  // namespace te_attn::flash
