#pragma once

struct __nv_bfloat16 {
  unsigned short bits;

  __device__ explicit operator float() const { return __uint_as_float(unsigned{bits} << 16); }
};
