// One more warpgroup, which widens streamed tiles from e4m3 to 16 bits. A tile lands in the left
// half of its buffer, and each row is widened in place.
#pragma once

#include "flash/sm90/sync.cuh"
#include "flash/tile/e4m3.cuh"
#include "flash/tile/shared_tile.cuh"
#include "flash/tile/walk.cuh"

namespace te_attn::flash::sm90 {

// A ring with a stop between the loader and the readers.
template <int kStages>
class WideningRing : public Ring<kStages> {
  using Base = Ring<kStages>;

 public:
  TE_DEVICE void init(int reading_warps) {
    Base::init(reading_warps, kGroupWarps);
    for (Barrier& barrier : landed_) barrier.init(1);
  }
  TE_DEVICE Barrier& acquire(uint32_t item) {
    Base::acquire(item);
    return landed_[Base::stage_of(item)];
  }
  TE_DEVICE void wait_until_landed(uint32_t item) const {
    landed_[Base::stage_of(item)].wait(item / kStages % 2);
  }

 private:
  Barrier landed_[kStages];
};

template <bool kIsWidened, int kStages>
using StreamRing = std::conditional_t<kIsWidened, WideningRing<kStages>, Ring<kStages>>;

// The part of a buffer that its load fills.
template <bool kIsEightBit, typename Tile>
TE_DEVICE auto& loaded_part(Tile& tile) {
  if constexpr (kIsEightBit) {
    return reinterpret_cast<SharedTile<Tile::kRows, Tile::kColumns / 2>&>(tile);
  } else {
    return tile;
  }
}

// A warp takes eight rows at a time, one to a lane, which avoids bank conflicts. Slabs go from
// right to left, so that nothing is overwritten before it is read.
template <typename Element, typename Tile>
TE_DEVICE void widen_in_place(Tile& tile, int warp) {
  static_assert(Tile::kRows % (8 * kGroupWarps) == 0);
  const int chunk = lane_index() / 8, first_row = 8 * warp + lane_index() % 8;
  const int from = Tile::offset_of(first_row, 8 * chunk),
            to = Tile::offset_of(first_row, 16 * chunk);
  TE_UNROLL
  for (int down = 0; down < Tile::kRows; down += 8 * kGroupWarps) {
    const auto at = [&](int slab, int offset) -> uint4& {
      return *reinterpret_cast<uint4*>(tile.bytes + slab * Tile::kSlabBytes + down * kSlabRowBytes +
                                       offset);
    };
    TE_UNROLL
    for (int slab = (Tile::kSlabs - 1) / 2; slab >= 0; --slab) {
      const uint4 halves[] = {at(slab, from), at(slab, from ^ kSlabRowBytes / 2)};
      __syncwarp();
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (2 * slab + half >= Tile::kSlabs) break;
        at(2 * slab + half, to) = widen_chunk<Element>(halves[half].x, halves[half].y);
        at(2 * slab + half, to ^ 16) = widen_chunk<Element>(halves[half].z, halves[half].w);
      }
    }
  }
}

template <typename Element, typename Tiles, typename Ring>
TE_DEVICE void widen_tile(Tiles& tiles, Ring& ring, uint32_t number, int warp) {
  ring.wait_until_landed(number);
  widen_in_place<Element>(tiles[ring.stage_of(number)], warp);
  fence_async_proxy();
  ring.publish(number);
}

template <typename Config, typename Storage>
TE_DEVICE void run_widener(const Params& params, Storage& shared, int warp) {
  uint32_t number = 0;
  shared.works.for_each([&](const Work& work, uint32_t) {
    TileWalk<Config> walk(params, work, work.head);
    for (walk.at_least_one_tile(); !walk.done(); walk.advance(), ++number) {
      if constexpr (Config::kWidensKeys) {
        widen_tile<typename Config::Element>(shared.first, shared.first_ring, number, warp);
      }
      widen_tile<typename Config::Probability>(shared.second, shared.second_ring, number, warp);
    }
  });
}

}  // namespace te_attn::flash::sm90
