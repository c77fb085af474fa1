// Small matrix products, blocked for the register file.
#pragma once

#include "flash/cpu/simd/vector.h"

namespace te_attn::flash_cpu {
namespace {

// The sums of one block take 24 of AVX-512's 32 registers, and 12 of the others' 16.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kWidth == 16 ? 4 : 2;

template <int kRows, int kVectors>
void multiply_block(const Product& product, int first_row, int first_column) {
  const int64_t row_stride = product.left_row_stride, result_stride = product.result_stride;
  const float* left = product.left + first_row * row_stride;
  const float* right = product.right + first_column;
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (int step = 0; step < product.depth; ++step) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] += left[row * row_stride] * floats(right + vector * kWidth);
      }
    }
    left += product.left_depth_stride;
    right += product.right_stride;
  }

  float* const result = product.result + first_row * result_stride + first_column;
  const float* const rescale = product.rescale;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    const float kept = rescale ? rescale[first_row + row] : 1;
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) {
      float* const target = result + row * result_stride + vector * kWidth;
      write(target, accumulate ? floats(target) * kept + sums[row][vector] : sums[row][vector]);
    }
  }
}

// Each of these two takes whole blocks, then hands the rest to the next smaller size.
template <int kRows, int kVectors>
void multiply_rows(const Product& product, int row, int column) {
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_block<kRows, kVectors>(product, row, column);
  }
  if constexpr (kRows > 1)
    multiply_rows<kRows == 2 ? 1 : kRows - 2, kVectors>(product, row, column);
}

template <int kVectors>
void multiply_columns(const Product& product, int column) {
  for (; column + (kVectors - 1) * kWidth < product.columns; column += kVectors * kWidth) {
    multiply_rows<kBlockRows, kVectors>(product, 0, column);
  }
  if constexpr (kVectors > 1) multiply_columns<kVectors - 1>(product, column);
}

void multiply(const Product& product) { multiply_columns<kBlockVectors>(product, 0); }

inline float dot(const float* left, const float* right, int count) {
  Floats sum = {};
  for (int i = 0; i < count; i += kWidth) sum += floats(left + i) * floats(right + i);
  return total(sum);
}

void multiply_thin(const float* keys, const float* lanes, int stride, Scores result) {
  for (int key = 0; key < result.keys; ++key) {
    float* const row = result.data + key * kTile;
    write(row, Floats{});
    for (int lane = 0; lane < result.lanes; ++lane) {
      row[lane] = dot(keys + key * stride, lanes + lane * stride, stride);
    }
  }
}

}  // namespace
}  // namespace te_attn::flash_cpu
