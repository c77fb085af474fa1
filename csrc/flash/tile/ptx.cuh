// Single instructions that both families use.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace te_attn::flash {

constexpr unsigned kAllLanes = 0xFFFFFFFFu;

TE_DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that all lanes agree, which lets it use the uniform registers.
template <typename T>
TE_DEVICE T warp_uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Keeps the compiler from moving the register's reads and writes across this point.
TE_DEVICE void pin_register(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }
TE_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// The lowest `count` bits, for any count.
TE_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(kAllLanes, 0, larger(count, 0)); }

// Takes the lower or upper two bytes, and repeats the sign of each over 16 bits.
TE_DEVICE uint32_t spread_signs(uint32_t bytes, bool upper) {
  uint32_t word;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(word) : "r"(bytes), "r"(upper ? 0xBBAA : 0x9988));
  return word;
}

TE_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TE_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

TE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l
// / 8.
template <bool kTranspose>
TE_DEVICE void load_matrices(uint32_t (&words)[4], uint32_t address) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
}

TE_DEVICE void add_to_global(float* target, const float* four_values) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(target),
            {four_values[0], four_values[1], four_values[2], four_values[3]});
#else
  TE_UNROLL
  for (int i = 0; i < 4; ++i) atomicAdd(target + i, four_values[i]);
#endif
}

// Gives a variable whatever some register holds, at no cost.
TE_DEVICE void leave_undefined(float& value) { asm volatile("" : "=f"(value)); }

// A kernel may be started while the one before it is finishing. Each calls this before it touches
// global memory.
TE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <typename Storage>
TE_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

}  // namespace te_attn::flash
