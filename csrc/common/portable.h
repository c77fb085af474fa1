// Lets one header serve both the CUDA kernels and the CPU code.
#pragma once

#ifdef __CUDACC__
#define TE_HOST_DEVICE __host__ __device__ __forceinline__
#define TE_DEVICE __device__ __forceinline__
#define TE_UNROLL _Pragma("unroll")
#define TE_NO_UNROLL _Pragma("unroll 1")
#else
#define TE_HOST_DEVICE inline
#define TE_UNROLL
#define TE_NO_UNROLL
#endif

namespace te_attn {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
#ifdef __CUDACC_RTC__
constexpr float kInfinity = __builtin_bit_cast(float, 0x7F800000u);
#else
constexpr float kInfinity = __builtin_huge_valf();
#endif

template <typename T>
TE_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
TE_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
TE_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

template <typename T>
TE_HOST_DEVICE constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <typename T>
TE_HOST_DEVICE constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

}  // namespace te_attn
