// Packs an arbitrary mask into bits, by query and by key, and classifies its blocks.
#include "flash/support/support.h"
#include "flash/tile/ptx.cuh"

namespace te_attn::flash {
namespace {

constexpr int kBlock = PackedMask::kBlock, kWarps = 8;

// One bit for each of four bools. The product gathers their lowest bits in its top byte.
TE_DEVICE uint32_t bits_of(uint32_t bools) { return bools * 0x01020408u >> 24; }

// The hidden keys among 64. Those past the end repeat the last, which also broadcasts a single one.
TE_DEVICE uint64_t hidden_keys(const Tensor& mask, const uint8_t* row, int first) {
  uint64_t hidden = 0;
  if (mask.stride[3] == 1 && first + kBlock <= mask.size[3] &&
      reinterpret_cast<uintptr_t>(row) % 16 == 0) {
    TE_UNROLL
    for (int i = 0; i < kBlock; i += 16) {
      const uint4 bools = *reinterpret_cast<const uint4*>(row + first + i);
      const uint64_t bits =
          bits_of(bools.x) | bits_of(bools.y) << 4 | bits_of(bools.z) << 8 | bits_of(bools.w) << 12;
      hidden |= bits << i;
    }
    return hidden;
  }
  for (int i = 0; i < kBlock; ++i) {
    hidden |= uint64_t{row[smaller(first + i, mask.size[3] - 1) * mask.stride[3]] != 0} << i;
  }
  return hidden;
}

// Transposes the 32 x 32 bits that a warp holds, by swapping ever smaller off-diagonal squares.
TE_DEVICE uint32_t transpose_bits(uint32_t row) {
  uint32_t low = 0x0000FFFFu;
  TE_UNROLL
  for (int size = 16; size > 0; size /= 2, low ^= low << size) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, row, size);
    row = lane_index() & size ? (row & ~low) | (other >> size & low)
                              : (row & low) | (other << size & ~low);
  }
  return row;
}

// A warp takes one block, and a lane rows l and l + 32 of it.
__global__ void __launch_bounds__(32 * kWarps) pack_mask_kernel(Tensor mask, PackedMask packed) {
  wait_for_previous_kernel();
  const int64_t block = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (block >= packed.blocks()) return;
  const int64_t block_row = block / packed.key_blocks;
  const int key = (block - block_row * packed.key_blocks) * kBlock;
  const int matrix = block_row / packed.query_blocks;
  const int query = (block_row - int64_t{matrix} * packed.query_blocks) * kBlock + lane_index();

  uint64_t visible[2];
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint8_t* row = mask.at<uint8_t>(matrix / packed.heads, matrix % packed.heads,
                                          smaller(query + 32 * half, mask.size[2] - 1));
    visible[half] = ~hidden_keys(mask, row, key);
  }
  const bool some_visible = __any_sync(kAllLanes, (visible[0] | visible[1]) != 0);
  const bool some_hidden = __any_sync(kAllLanes, ~(visible[0] & visible[1]) != 0);
  if (lane_index() == 0) {
    packed.states[block] =
        some_visible * MaskEntry::kSomeVisible | some_hidden * MaskEntry::kSomeHidden;
  }
  if (!some_visible || !some_hidden) return;
  TE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int64_t index = block * kBlock + 32 * half + lane_index();
    packed.query_rows[index] = visible[half];
    packed.key_rows[index] = transpose_bits(visible[0] >> 32 * half) |
                             uint64_t{transpose_bits(visible[1] >> 32 * half)} << 32;
  }
}

PackedMask shaped_for(const Tensor& mask) {
  PackedMask packed;
  packed.batches = mask.size[0];
  packed.heads = mask.size[1];
  packed.query_blocks = ceil_div(mask.size[2], kBlock);
  packed.key_blocks = ceil_div(mask.size[3], kBlock);
  return packed;
}

}  // namespace

size_t packed_mask_bytes(const Tensor& mask) {
  return shaped_for(mask).blocks() * (2 * kBlock * sizeof(uint64_t) + 1);
}

PackedMask view_packed_mask(const Tensor& mask, void* buffer) {
  PackedMask packed = shaped_for(mask);
  packed.query_rows = static_cast<uint64_t*>(buffer);
  packed.key_rows = packed.query_rows + packed.blocks() * kBlock;
  packed.states = reinterpret_cast<uint8_t*>(packed.key_rows + packed.blocks() * kBlock);
  return packed;
}

void pack_mask(const Call& call, const Tensor& mask, const PackedMask& packed) {
  call.launch(reinterpret_cast<const void*>(pack_mask_kernel),
              ceil_div<int64_t>(packed.blocks(), kWarps), 32 * kWarps, 0, mask, packed);
}

}  // namespace te_attn::flash
