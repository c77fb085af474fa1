// Moves rows between a tensor's dtype and float scratch. The compiler vectorises the plain loops.
#pragma once

#include "flash/cpu/simd/vector.h"

namespace te_attn::flash_cpu {
namespace {

struct Float32 {
  using Stored = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

// `condition ? yes : no` with no branch, which would stop the vectoriser.
inline uint32_t pick(bool condition, uint32_t yes, uint32_t no) {
  return no ^ ((yes ^ no) & -uint32_t{condition});
}

// Drops the low bits, rounding to the nearest and ties to even.
inline uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

struct BFloat16 {
  using Stored = uint16_t;
  static float widen(uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    return pick(value != value, 0x7FC0, round_off(same_bits<uint32_t>(value), 16));
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float widen(uint16_t bits) {
    const int32_t size = bits & 0x7FFF;
    const uint32_t normal = (size << 13) + pick(size >= 0x7C00, 2 * kRebias, kRebias);
    const uint32_t subnormal = same_bits<uint32_t>(size * 0x1p-24f);
    return same_bits<float>(pick(size < 0x400, subnormal, normal) | (bits & 0x8000u) << 16);
  }
  static uint16_t narrow(float value) {
    const float size = __builtin_fabsf(value);
    const uint32_t normal = round_off(same_bits<uint32_t>(size) - kRebias, 13);
    // Floats just above a half are spaced as float16's subnormals are.
    const uint32_t subnormal = same_bits<uint32_t>(size + 0.5f) - same_bits<uint32_t>(0.5f);
    uint32_t bits = pick(size < 0x1p-14f, subnormal, normal);
    bits = pick(size >= 0x1p16f, 0x7C00, bits);
    bits = pick(value != value, 0x7E00, bits);
    return bits | (same_bits<uint32_t>(value) >> 16 & 0x8000);
  }
};

struct E4m3 {
  using Stored = uint8_t;

  static float widen(uint8_t bits) {
    const int32_t size = bits & 0x7F;
    const uint32_t normal = pick(size == 0x7F, 0x7FC00000, (size << 20) + ((127 - 7) << 23));
    const uint32_t subnormal = same_bits<uint32_t>(size * 0x1p-9f);
    return same_bits<float>(pick(size < 8, subnormal, normal) | (bits & 0x80u) << 24);
  }
};

template <typename Visit>
inline void with_format(DType dtype, Visit visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  visit(Float32{});
}

template <typename Format>
inline void load_as(const void* source, int64_t stride, int count, float scale,
                    float* __restrict row) {
  const auto* values = static_cast<const typename Format::Stored*>(source);
  if (stride == 1) {
    for (int i = 0; i < count; ++i) row[i] = Format::widen(values[i]) * scale;
  } else {
    for (int i = 0; i < count; ++i) row[i] = Format::widen(values[i * stride]) * scale;
  }
}

void load(DType dtype, const void* source, int64_t stride, int count, float scale, float* row) {
  with_format(dtype,
              [&](auto format) { load_as<decltype(format)>(source, stride, count, scale, row); });
}

void store(DType dtype, const float* __restrict row, int count, float scale, void* destination) {
  with_format(dtype, [&](auto format) {
    auto* values = static_cast<typename decltype(format)::Stored*>(destination);
    for (int i = 0; i < count; ++i) values[i] = format.narrow(row[i] * scale);
  });
}

void store_residual(DType dtype, const float* __restrict row, int count, void* destination) {
  with_format(dtype, [&](auto format) {
    auto* values = static_cast<typename decltype(format)::Stored*>(destination);
    for (int i = 0; i < count; ++i) {
      values[i] = format.narrow(row[i] - format.widen(format.narrow(row[i])));
    }
  });
}

void divide(float* row, int count, float divisor) {
  for (int i = 0; i < count; i += kWidth) write(row + i, floats(row + i) / divisor);
}

inline void interleave(Quad& first, Quad& second) {
  const Quad low = {first[0], second[0], first[1], second[1]};
  second = Quad{first[2], second[2], first[3], second[3]};
  first = low;
}

void transpose(const float* rows, int row_count, int stride, float* columns) {
  for (int row = 0; row < row_count; row += 4) {
    for (int column = 0; column < stride; column += 4) {
      Quad block[4];
      for (int i = 0; i < 4; ++i) block[i] = read<Quad>(rows + (row + i) * stride + column);
      interleave(block[0], block[2]);
      interleave(block[1], block[3]);
      interleave(block[0], block[1]);
      interleave(block[2], block[3]);
      for (int i = 0; i < 4; ++i) write(columns + (column + i) * kTile + row, block[i]);
    }
  }
}

}  // namespace
}  // namespace te_attn::flash_cpu
