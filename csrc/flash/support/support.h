// The small kernels that run before and after the attention kernels.
#pragma once

#include "flash/call.h"

namespace te_attn::flash {

// Finds each batch entry's first and last real row, and packs the mask into bits.
PaddingMap map_padding(const Call& call, const bool* padding, int batch, int rows);

size_t packed_mask_bytes(const Tensor& mask);
// Describes a buffer of packed_mask_bytes(mask) bytes.
PackedMask view_packed_mask(const Tensor& mask, void* buffer);
void pack_mask(const Call& call, const Tensor& mask, const PackedMask& packed);

// What a schedule's kernel will not write: the rows past each sequence's end.
struct Leftovers {
  Tensor matrices[2];
  bool statistics = false;
};

// Fills params.schedule's list and counter, if it has them, and zeroes the leftovers.
void prepare_schedule(const Call& call, const Params& params, const Leftovers& leftovers);

// Both go over params.schedule, which has query tiles of QueryScratch::kAlignment rows.
void fill_query_scratch(const Call& call, const Params& params);
void finish_dq(const Call& call, const Params& params);

void merge_splits(const Call& call, const Params& params);

// The same bias in scratch, with contiguous rows aligned to 16 bytes. It must vary by key.
Tensor copy_bias_to_aligned_rows(const Call& call, const Tensor& bias, DType dtype);

}  // namespace te_attn::flash
