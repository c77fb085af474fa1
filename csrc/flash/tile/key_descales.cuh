// Where the descales of int8 keys are kept. support/quantize.cu writes them.
#pragma once

#include "flash/tile/work.cuh"

namespace te_attn::flash {

// Of one tile. Every eighth key shares one, so a lane of the forward needs only two.
struct alignas(16) KeyDescales {
  float of_key[8];
};

// The number of a sequence's first tile. In a packed buffer, no two sequences share one.
TE_DEVICE int first_tile(const Extent& extent, const Side& side, int batch, int tile_rows) {
  return extent.packed ? side.start / tile_rows + batch : 0;
}

// `descales` is [entries, heads, tiles].
TE_DEVICE KeyDescales* key_descales_of(const Tensor& descales, const Extent& extent,
                                       const Side& keys, int batch, int head, int key,
                                       int tile_rows) {
  const int tile = first_tile(extent, keys, batch, tile_rows) + key / tile_rows;
  return descales.at<KeyDescales>(keys.entry, head, tile);
}

}  // namespace te_attn::flash
