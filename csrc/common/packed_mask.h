// An arbitrary mask cut into square blocks, with bits only for those that are partly visible.
#pragma once

#include "common/arguments.h"

namespace te_attn {

// What is known of one block. te_attn/_torch/block_mask.py writes these.
struct MaskEntry {
  static constexpr int kSomeVisible = 1, kSomeHidden = 2, kStateBits = 2, kRunBits = 14;

  int word;

  TE_HOST_DEVICE int state() const { return word & (kSomeVisible | kSomeHidden); }
  TE_HOST_DEVICE bool is_partial() const { return state() == (kSomeVisible | kSomeHidden); }
  // Where a partial block's bits are.
  TE_HOST_DEVICE int slot() const { return word >> kStateBits; }
  // At least this many blocks are hidden, from this one towards the first key or the first query.
  TE_HOST_DEVICE int hidden_run(bool of_queries) const {
    const int run = word >> (kStateBits + of_queries * kRunBits) & ((1 << kRunBits) - 1);
    return state() == kSomeHidden ? run : 0;
  }
};

// A block mask has `entries`. A dense mask is packed without waiting for the device, so it has room
// for every block's bits, and needs only `states`.
struct PackedMask {
  static constexpr int kBlock = 64;

  uint64_t* query_rows = nullptr;  // [slot, query]: a set bit is a visible key
  uint64_t* key_rows = nullptr;    // [slot, key]: a set bit is a query that sees it
  uint8_t* states = nullptr;       // [block]
  const int* entries = nullptr;    // [block]
  int batches = 0, heads = 0, query_blocks = 0, key_blocks = 0;

  TE_HOST_DEVICE static PackedMask of_block_mask(const Inputs& inputs) {
    const auto& [entries, stride, size] = inputs.mask_blocks;
    return {inputs.mask_bits.at<uint64_t>(0),
            inputs.mask_bits.at<uint64_t>(1),
            nullptr,
            static_cast<const int*>(entries),
            size[0],
            size[1],
            size[2],
            size[3]};
  }

  TE_HOST_DEVICE explicit operator bool() const { return query_rows != nullptr; }
  TE_HOST_DEVICE int64_t blocks() const {
    return int64_t{batches} * heads * query_blocks * key_blocks;
  }
  // Clamping both broadcasts an axis of size 1 and keeps a ragged tile inside the mask.
  TE_HOST_DEVICE int matrix_of(int batch, int head) const {
    return smaller(batch, batches - 1) * heads + smaller(head, heads - 1);
  }
  TE_HOST_DEVICE int64_t block_at(int batch, int head, unsigned query, unsigned key) const {
    const int64_t row = int64_t{matrix_of(batch, head)} * query_blocks +
                        smaller<int>(query / kBlock, query_blocks - 1);
    return row * key_blocks + smaller<int>(key / kBlock, key_blocks - 1);
  }
  TE_HOST_DEVICE MaskEntry entry_of(int64_t block) const {
    return {entries ? entries[block] : states[block]};
  }

  // The visible columns in one row of a block. Rows are queries, or keys if `transposed`.
  TE_HOST_DEVICE uint64_t visible_in(int64_t block, unsigned row, bool transposed = false) const {
    const MaskEntry entry = entry_of(block);
    const int64_t slot = entries ? entry.slot() : block;
    const uint64_t* bits = (transposed ? key_rows : query_rows) + slot * kBlock + row % kBlock;
    return entry.is_partial() ? *bits : entry.state() == MaskEntry::kSomeVisible ? ~uint64_t{0} : 0;
  }
  TE_HOST_DEVICE bool shows(int batch, int head, int query, int key) const {
    return visible_in(block_at(batch, head, query, key), query) >> key % kBlock & 1;
  }
};

}  // namespace te_attn
