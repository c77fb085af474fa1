#include "fused/guards.h"

#include <algorithm>

#include "common/ranges.h"
#include "fused/elementwise.cuh"

namespace te_attn::fused {
namespace {

// Below this a bias swallows the score, and cuDNN's product with log2(e) is exact only for a power
// of two. An inexact one would put the probabilities out by a factor of exp(64) or more.
constexpr float kHugeBias = -0x1p29f;
constexpr uint32_t kMantissa = (1u << 23) - 1;

TE_DEVICE float rounded_if_huge(float value) {
  return value < kHugeBias ? __uint_as_float(__float_as_uint(value) & ~kMantissa) : value;
}

// Below this, float32 has too few bits left for a score and its product with log2(e).
constexpr float kLowBias = -0x1p12f;

TE_DEVICE float shift_of(const Tensor& shifts, int batch, int head, int row) {
  return shifts ? *shifts.at<float>(batch, head, row) : 0;
}

enum class RowState : uint8_t { kPadding, kAlone, kLive };

TE_DEVICE RowState state_of(const Tensor& states, int batch, int row) {
  return states ? *states.at<RowState>(batch, row) : RowState::kLive;
}

TE_DEVICE bool is_live(const Tensor& states, int batch, int row) {
  return state_of(states, batch, row) == RowState::kLive;
}

TE_DEVICE void clear_row(const Tensor& tensor, int batch, int row, int head) {
  auto* chunks = reinterpret_cast<uint4*>(tensor.at<uint16_t>(batch, row, head));
  for (int chunk = 0; chunk < tensor.size[3] / kChunk; ++chunk) chunks[chunk] = {};
}

// One side of the problem, as the kernels below see it.
struct SideView {
  Extent extent;
  Rows rows;
  int max_length;
  Tensor lengths;

  TE_DEVICE Span span(int batch) const {
    Span span = span_of(extent, rows, batch);
    if (rows.padding) span.real.end = *lengths.at<int>(batch);
    span.real.end = smaller(span.real.end, max_length);
    return span;
  }

  TE_DEVICE bool hides(int batch, int row) const {
    return rows.padding && rows.padding[int64_t{batch} * extent.rows + row];
  }

  // The last sequence that starts at or before a row of a packed buffer.
  TE_DEVICE int sequence_at(int row, int sequences) const {
    const int* starts = rows.starts ? rows.starts : rows.cu_seqlens;
    int low = 0, high = sequences - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      starts[middle] <= row ? low = middle : high = middle - 1;
    }
    return low;
  }
};

struct FindEnds {
  SideView side;

  TE_DEVICE void operator()(int batch, int row, int, int) const {
    const bool ends_run = row + 1 == side.extent.rows || side.hides(batch, row + 1);
    if (ends_run && !side.hides(batch, row)) atomicMax(side.lengths.at<int>(batch), row + 1);
  }
};

constexpr int kMostRaggedTensors = 6;

struct RaggedOffsets {
  Tensor table;
  int count;
  int64_t strides[kMostRaggedTensors];

  // Sequences that only fill up the plan's batch are empty, and start where the buffer ends.
  TE_DEVICE void write(const SideView& side, int batch, int sequences) const {
    const int64_t rows = side.extent.rows;
    int64_t start = smaller(batch, sequences) * rows;
    if (side.extent.packed) start = batch < sequences ? side.span(batch).start : rows;
    for (int index = 0; index < count; ++index) {
      *table.at<int64_t>(index, batch) = start * strides[index];
    }
  }
};

struct WriteLengths {
  int sequences;
  SideView q, kv;
  RaggedOffsets q_offsets, kv_offsets;

  TE_DEVICE void operator()(int batch, int, int, int) const {
    q_offsets.write(q, batch, sequences);
    kv_offsets.write(kv, batch, sequences);
    if (batch == q.lengths.size[0]) return;
    const int length_q = batch < sequences ? q.span(batch).real.end : 0;
    const int length_kv = batch < sequences ? kv.span(batch).real.end : 0;
    const bool skipped = length_q == 0 || length_kv == 0;
    *q.lengths.at<int>(batch) = skipped ? 0 : length_q;
    *kv.lengths.at<int>(batch) = skipped ? 0 : length_kv;
  }
};

struct MarkRows {
  Problem problem;
  SideView q, kv;
  bool marks_keys;
  Tensor states;

  TE_DEVICE void operator()(int entry, int row, int, int) const {
    const SideView& side = marks_keys ? kv : q;
    const int batch = side.extent.packed ? side.sequence_at(row, problem.batch) : entry;
    const Sequence sequence{q.span(batch), kv.span(batch)};
    const Span span = marks_keys ? sequence.kv : sequence.q;
    const Band band =
        marks_keys ? sequence.queries_of_keys(problem) : sequence.keys_of_queries(problem);
    const int index = row - span.start;
    RowState state = band.seen_by(index).empty() ? RowState::kAlone : RowState::kLive;
    if (!span.real.contains(index) || side.hides(batch, index)) state = RowState::kPadding;
    *states.at<RowState>(entry, row) = state;
  }
};

template <typename T>
struct CopyLiveRows {
  Tensor source, target, states, residual, shifts;

  TE_DEVICE void operator()(int batch, int row, int head, int chunk) const {
    Chunk<T> copy = {};
    if (row < source.size[1] && is_live(states, batch, row)) {
      copy = reinterpret_cast<const Chunk<T>*>(source.at<T>(batch, row, head))[chunk];
      if (residual && shift_of(shifts, batch, head, row) == 0) {
        const float factor = expf(-*residual.at<float>(batch, head, row));
        for (T& value : copy.values) value = static_cast<float>(value) * factor;
      }
    }
    reinterpret_cast<Chunk<T>*>(target.at<T>(batch, row, head))[chunk] = copy;
  }
};

struct ClearDeadRows {
  Tensor tensor, states;

  TE_DEVICE void operator()(int batch, int row, int head, int) const {
    if (!is_live(states, batch, row)) clear_row(tensor, batch, row, head);
  }
};

template <typename Source, typename Target>
struct StageBias {
  Tensor bias, mask, states_q, states_kv, target;
  float scale;
  int keys;

  TE_DEVICE float value_at(int batch, int head, int row, int key) const {
    if (key >= keys || !is_live(states_q, batch, row)) return 0;
    if (!is_live(states_kv, batch, key)) return -kInfinity;
    if (mask && *mask.at<bool>(batch, head, row, key)) return -kInfinity;
    if (!bias) return 0;
    return rounded_if_huge(scale * static_cast<float>(*bias.at<Source>(batch, head, row, key)));
  }

  TE_DEVICE void operator()(int batch, int head, int row, int chunk) const {
    Chunk<Target> staged;
    TE_UNROLL
    for (int index = 0; index < kChunk; ++index) {
      staged.values[index] = value_at(batch, head, row, chunk * kChunk + index);
    }
    reinterpret_cast<Chunk<Target>*>(target.at<Target>(batch, head, row))[chunk] = staged;
  }
};

template <typename T>
struct ShiftLowRows {
  Tensor bias, shifts;
  int keys;

  TE_DEVICE void operator()(int batch, int head, int row, int) const {
    T* values = bias.at<T>(batch, head, row);
    float largest = -kInfinity;
    for (int first = 0; first < keys && largest < kLowBias; first += kChunk) {
      const Chunk<T> chunk = *reinterpret_cast<const Chunk<T>*>(values + first);
      TE_UNROLL
      for (int index = 0; index < kChunk; ++index) {
        if (first + index < keys) largest = fmaxf(largest, chunk.values[index]);
      }
    }
    const bool is_low = kHugeBias < largest && largest < kLowBias;
    *shifts.at<float>(batch, head, row) = is_low ? largest : 0;
    for (int key = 0; is_low && key < keys; ++key) {
      const float value = values[key];
      if (value > kHugeBias) values[key] = value - largest;
    }
  }
};

struct FinishForward {
  Tensor peak, sum, shifts, states, sink;
  Outputs outputs;

  TE_DEVICE void operator()(int batch, int head, int row, int) const {
    const auto element = [&](const Tensor& tensor) { return tensor.at<float>(batch, head, row); };
    float largest = is_live(states, batch, row) ? *element(peak) : -kInfinity;
    float lse = largest, residual = 0;
    if (largest == -kInfinity) {
      clear_row(outputs.out, batch, row, head);
      if (sink && state_of(states, batch, row) != RowState::kPadding) lse = *sink.at<float>(head);
    } else if (sum) {
      const float log_sum = logf(*element(sum)), shift = shift_of(shifts, batch, head, row);
      lse = largest + log_sum + shift;
      residual = shift - lse + largest + log_sum;
      largest += shift;
    }
    *element(outputs.lse) = lse;
    if (outputs.lse_residual) *element(outputs.lse_residual) = residual;
    if (outputs.row_max) *element(outputs.row_max) = largest;
  }
};

template <typename T>
struct PrepareBackward {
  Outputs outputs;
  Tensor dout, shifts, states, sink, guarded_lse, dsink_shares;

  TE_DEVICE float dot_with_output(int batch, int head, int row) const {
    const auto* left = reinterpret_cast<const Chunk<T>*>(dout.at<T>(batch, row, head));
    const auto* right = reinterpret_cast<const Chunk<T>*>(outputs.out.at<T>(batch, row, head));
    float dot = 0;
    for (int chunk = 0; chunk < dout.size[3] / kChunk; ++chunk) {
      const Chunk<T> a = left[chunk], b = right[chunk];
      TE_UNROLL
      for (int index = 0; index < kChunk; ++index) {
        dot += static_cast<float>(a.values[index]) * static_cast<float>(b.values[index]);
      }
    }
    return dot;
  }

  TE_DEVICE void operator()(int batch, int head, int row, int) const {
    const auto element = [&](const Tensor& tensor) { return tensor.at<float>(batch, head, row); };
    const float lse = *element(outputs.lse);
    const bool empty = !is_live(states, batch, row) || lse == -kInfinity;
    const float shift = shift_of(shifts, batch, head, row);
    const float residual = shift != 0 && outputs.lse_residual ? *element(outputs.lse_residual) : 0;
    // +inf makes every probability 0, not NaN. Another backend's lse has yet to be rounded.
    *element(guarded_lse) = empty ? kInfinity : rounded_if_huge(lse - shift + residual);
    if (!dsink_shares) return;
    const float weight = expf(*sink.at<float>(head) - lse);  // dout carries the residual
    *element(dsink_shares) = empty ? 0 : -weight * dot_with_output(batch, head, row);
  }
};

RaggedOffsets ragged_offsets(const Side& side) {
  if (side.strides.size() > kMostRaggedTensors) throw std::length_error("too many ragged tensors");
  RaggedOffsets offsets{side.offsets, static_cast<int>(side.strides.size()), {}};
  std::copy(side.strides.begin(), side.strides.end(), offsets.strides);
  return offsets;
}

Grid leading_axes(const Tensor& tensor) { return {tensor.size[0], tensor.size[1], tensor.size[2]}; }

}  // namespace

void locate_rows(const Problem& problem, const Inputs& inputs, const Side& q, const Side& kv,
                 cudaStream_t stream) {
  const SideView q_view{problem.q, inputs.q_rows, q.max_length, q.lengths};
  const SideView kv_view{problem.kv, inputs.kv_rows, kv.max_length, kv.lengths};
  for (const SideView& side : {q_view, kv_view}) {
    if (!side.rows.padding) continue;
    check_cuda(cudaMemsetAsync(side.lengths.data, 0, problem.batch * sizeof(int), stream),
               "clear the lengths");
    for_each({problem.batch, side.extent.rows}, stream, FindEnds{side});
  }
  for (const Side* side : {&q, &kv}) {
    if (!side->states) continue;
    for_each(leading_axes(side->states), stream,
             MarkRows{problem, q_view, kv_view, side == &kv, side->states});
  }
  // Last, since it zeroes the lengths of skipped sequences.
  for_each({q.lengths.size[0] + 1}, stream,
           WriteLengths{problem.batch, q_view, kv_view, ragged_offsets(q), ragged_offsets(kv)});
}

void copy_live_rows(DType dtype, const Tensor& source, const Tensor& target, const Tensor& states,
                    const Tensor& residual, const Tensor& shifts, cudaStream_t stream) {
  Grid grid = leading_axes(target);
  grid.size3 = target.size[3] / kChunk;
  with_half_type(dtype, [&](auto value) {
    for_each(grid, stream, CopyLiveRows<decltype(value)>{source, target, states, residual, shifts});
  });
}

void clear_dead_rows(const Tensor& tensor, const Tensor& states, cudaStream_t stream) {
  for_each(leading_axes(tensor), stream, ClearDeadRows{tensor, states});
}

void stage_bias(const Problem& problem, const Inputs& inputs, const Tensor& states_q,
                const Tensor& states_kv, const Tensor& target, DType target_dtype,
                const Tensor& shifts, cudaStream_t stream) {
  Grid grid = leading_axes(target);
  grid.size3 = ceil_div(target.size[3], kChunk);
  with_type(problem.bias_dtype, [&](auto source_value) {
    with_type(target_dtype, [&](auto target_value) {
      using Stage = StageBias<decltype(source_value), decltype(target_value)>;
      for_each(grid, stream,
               Stage{inputs.bias, inputs.mask, states_q, states_kv, target,
                     static_cast<float>(problem.bias_scale), problem.kv.rows});
    });
  });
  if (!shifts) return;
  with_type(target_dtype, [&](auto value) {
    for_each(leading_axes(target), stream,
             ShiftLowRows<decltype(value)>{target, shifts, problem.kv.rows});
  });
}

void finish_forward(const Tensor& peak, const Tensor& sum, const Tensor& shifts,
                    const Tensor& states, const Tensor& sink, const Outputs& outputs,
                    cudaStream_t stream) {
  for_each(leading_axes(outputs.lse), stream,
           FinishForward{peak, sum, shifts, states, sink, outputs});
}

void prepare_backward(DType dtype, const Outputs& outputs, const Tensor& dout, const Tensor& shifts,
                      const Tensor& states, const Tensor& sink, const Tensor& lse,
                      const Tensor& dsink_shares, cudaStream_t stream) {
  with_half_type(dtype, [&](auto value) {
    for_each(
        leading_axes(outputs.lse), stream,
        PrepareBackward<decltype(value)>{outputs, dout, shifts, states, sink, lse, dsink_shares});
  });
}

}  // namespace te_attn::fused
