// Small kernels around cuDNN that hold it to the backend contract. docs/cudnn.md lists the faults.
//
// A row is live if it is real and its band holds a real row of the other side; if it is only real,
// it is alone. `states` tensors, uint8 [batch, rows], record this, and may be absent if all rows
// are live. Rows of q, k, v, out and their gradients are aligned to 16 bytes.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "common/arguments.h"

namespace te_attn::fused {

// What `locate_rows` finds out about the query side or the key side.
struct Side {
  int max_length = 0;  // of the plan
  Tensor lengths;      // int32 [plan's batch]
  Tensor states;
  Tensor offsets;                // int64 [tensors, more than the plan's batch]; for a ragged plan
  std::vector<int64_t> strides;  // between rows, of each tensor in `offsets`
};

void locate_rows(const Problem& problem, const Inputs& inputs, const Side& q, const Side& kv,
                 cudaStream_t stream);

// Copies the live rows, each divided by exp(residual) if that is given, and zeroes all others.
// A row with a shift is not divided.
void copy_live_rows(DType dtype, const Tensor& source, const Tensor& target, const Tensor& states,
                    const Tensor& residual, const Tensor& shifts, cudaStream_t stream);

void clear_dead_rows(const Tensor& tensor, const Tensor& states, cudaStream_t stream);

// Folds the bias, the mask and the padding into one tensor, whose rows have room for a multiple of
// 8 elements. A row that is low throughout would cost cuDNN's scores their precision, so its
// maximum is subtracted and recorded in `shifts`, float32 [batch, heads, rows]; other rows record
// 0.
void stage_bias(const Problem& problem, const Inputs& inputs, const Tensor& states_q,
                const Tensor& states_kv, const Tensor& target, DType target_dtype,
                const Tensor& shifts, cudaStream_t stream);

// Fills the statistics from cuDNN's, and zeroes the rows of `out` that saw no key. `peak` is the
// row maximum if `sum` is given, and the log-sum-exp if not.
void finish_forward(const Tensor& peak, const Tensor& sum, const Tensor& shifts,
                    const Tensor& states, const Tensor& sink, const Outputs& outputs,
                    cudaStream_t stream);

// Writes the log-sum-exp for cuDNN's backward, and each row's share of the sink's gradient.
void prepare_backward(DType dtype, const Outputs& outputs, const Tensor& dout, const Tensor& shifts,
                      const Tensor& states, const Tensor& sink, const Tensor& lse,
                      const Tensor& dsink_shares, cudaStream_t stream);

}  // namespace te_attn::fused
