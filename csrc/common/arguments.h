// What Python hands to a kernel. te_attn/_core/operands.py defines each field's meaning.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace te_attn {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

TE_HOST_DEVICE constexpr int element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// How q, k and v are stored: all in the problem's dtype; k and v in e4m3; all three in e4m3; or,
// once flash has quantised them, q and k in int8.
enum class Encoding { kWide, kE4m3Cache, kE4m3, kInt8 };

// A tensor of up to four axes, or nothing. Strides count elements, and are 0 on an axis of size 1,
// so indexing broadcasts.
struct Tensor {
  void* data = nullptr;
  int64_t stride[4] = {};
  int size[4] = {1, 1, 1, 1};

  TE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <typename T>
  TE_HOST_DEVICE T* at(int i0, int i1 = 0, int i2 = 0, int i3 = 0) const {
    return static_cast<T*>(data) + i0 * stride[0] + i1 * stride[1] + i2 * stride[2] +
           i3 * stride[3];
  }
};

// The extent of the query side or of the key side.
struct Extent {
  int rows = 0;         // of one batch entry, or of the whole buffer if packed
  int max_length = 0;   // for a packed buffer, only a promise by the caller
  bool packed = false;  // thd
};

// Stands for "no bound" in a window, and is small enough to add positions to.
constexpr int kUnbounded = 1 << 29;

struct Problem {
  DType dtype = DType::kFloat32;
  DType bias_dtype = DType::kFloat32;
  Encoding encoding = Encoding::kWide;
  int batch = 0, heads = 0, kv_heads = 0, head_qk = 0, head_v = 0;
  Extent q, kv;
  int window_left = kUnbounded, window_right = kUnbounded;
  bool bottom_right = false;
  double scale = 1, bias_scale = 1, softcap = 0, dropout = 0;
  int head_offset = 0, batch_offset = 0;
  bool deterministic = false, precise = false, batch_invariant = false, fp8 = false;
  int dropout_step = 1;  // 0 gives all sequences and heads one dropout pattern
};

struct Rows {
  const int* cu_seqlens = nullptr;
  const int* starts = nullptr;
  const bool* padding = nullptr;
  const int* offsets = nullptr;
};

struct Inputs {
  Tensor q, k, v;
  Rows q_rows, kv_rows;
  Tensor bias, mask, packed_mask, slopes, sink, seed, page_table;
  Tensor q_descale, k_descale, v_descale;
  Tensor mask_blocks, mask_bits, mask_order;
};

struct Outputs {
  Tensor out, lse, lse_residual, row_max, out_residual;
};

struct Gradients {
  Tensor dq, dk, dv, dbias, dsink;
};

// What a score function reads, and the float32 sums of those that have a gradient.
constexpr int kMaxCaptured = 8;
struct CapturedTensors {
  Tensor values[kMaxCaptured];
  void* gradients[kMaxCaptured] = {};
};

// All the tensors of one pass.
struct Tensors {
  Inputs inputs;
  Outputs outputs;
  Tensor dout, dlse;  // these and the gradients are for a backward
  Gradients gradients;
  CapturedTensors captured;
};

}  // namespace te_attn
