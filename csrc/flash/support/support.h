// The small kernels that run before and after the attention kernels.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

// Gives a tensor the strides of a contiguous one, and returns its number of elements.
inline int64_t make_contiguous(Tensor& tensor) {
  int64_t elements = 1;
  for (int axis = 3; axis >= 0; --axis) {
    tensor.stride[axis] = tensor.size[axis] > 1 ? elements : 0;
    elements *= tensor.size[axis];
  }
  return elements;
}

// One of a kernel's instances for float16, bfloat16 and float32.
template <typename Kernel>
const void* for_dtype(DType dtype, Kernel half, Kernel bfloat, Kernel single) {
  return reinterpret_cast<const void*>(dtype == DType::kFloat16    ? half
                                       : dtype == DType::kBFloat16 ? bfloat
                                                                   : single);
}

// Copies matrices that differ in strides and width. Columns that the source lacks become 0.
void copy_rows(const Call& call, const Tensor& source, const Tensor& target, DType dtype);

// Sums float32 `parts` over their first two axes, into contiguous values of any dtype.
void sum_parts(const Call& call, const Tensor& parts, void* totals, DType dtype);

// For each padding mask, finds each batch entry's first and last real row and packs it into bits.
void map_padding(const Call& call, Params& params);

size_t packed_mask_bytes(const Tensor& mask);
// Describes a buffer of packed_mask_bytes(mask) bytes.
PackedMask view_packed_mask(const Tensor& mask, void* buffer);
void pack_mask(const Call& call, const Tensor& mask, const PackedMask& packed);

// What a schedule's kernel will not write: the rows past each sequence's end.
struct Leftovers {
  Tensor matrices[2];
  bool statistics = false;
};

// A counter that will be 0 when the next kernel starts.
int* take_counter(const Call& call);

// If params.schedule has a list, fills that, clears its counter and zeroes the leftovers.
void prepare_schedule(const Call& call, const Params& params, const Leftovers& leftovers);

// For a backward in one pass, fills the QueryScratch. Also zeroes the call's counters, and all
// scratch that was allocated from `first_cleared` on. It goes over params.schedule, whose tiles
// have kPreparedQueries rows.
constexpr int kPreparedQueries = 128;
void prepare_one_pass(const Call& call, const Params& params, void* first_cleared);

// Rounds each of the call's GradientSums into its gradient.
void finish_sums(const Call& call, const Params& params);

void merge_splits(const Call& call, const Params& params);

// The same bias in scratch, with contiguous rows aligned to 16 bytes. It must vary by key.
Tensor copy_bias_to_aligned_rows(const Call& call, const Tensor& bias, DType dtype);

}  // namespace te_attn::flash
